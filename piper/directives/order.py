"""`order`: say in which order a device runs its tasks."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from piper.directives.base import Directive, FilterField
from piper.ir import dag as ir
from piper.ir.filters import Matcher


class Order(Directive):
    """Slots run in turn. The filters of one slot are interleaved, to hide their communication."""

    filters: Annotated[list[Annotated[list[FilterField], Field(min_length=1)]], Field(min_length=1)]

    def rewrite(self, dag: ir.Dag, where: str) -> ir.Dag:
        matcher = Matcher(dag)
        slots = tuple(tuple(map(matcher.select, slot)) for slot in self.filters)
        return replace(dag, orders=(*dag.orders, ir.Ordering(where, slots)))
