"""`recompute`: trade the memory of saved activations for work in the backward pass."""

from dataclasses import replace
from typing import Literal

from piper.directives.base import Directive, FilterField, changed, whole_chunks
from piper.ir.dag import Dag


class Recompute(Directive):
    """`full` saves only each layer's inputs. `selective` also saves what is costly to make again:
    matmuls with weights, and fused attention."""

    filter: FilterField
    mode: Literal["none", "selective", "full"] = "full"

    def rewrite(self, dag: Dag, where: str) -> Dag:
        return changed(
            dag, whole_chunks(dag, self.filter), lambda n: replace(n, recompute=self.mode)
        )
