"""`cost`: say how long a region's passes take, so that lowering need not go by FLOPs."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from piper.directives.base import Directive, FilterField, changed, whole_chunks
from piper.ir.dag import Dag, PassTimes

Seconds = Annotated[float, Field(ge=0, le=1e6, strict=True)]


class Cost(Directive):
    """The matching chunks share `seconds` evenly. `hop_seconds` is the time of their messages to
    and from later regions."""

    filter: FilterField
    seconds: dict[Literal["F", "B", "BI", "BW"], Seconds]
    hop_seconds: Seconds = 0.0

    def rewrite(self, dag: Dag, where: str) -> Dag:
        chunks, given = whole_chunks(dag, self.filter), self.seconds
        whole = given.get("B", given.get("BI", 0.0) + given.get("BW", 0.0))
        seconds = {"F": 0.0, "B": whole, "BI": whole / 2, "BW": whole / 2}
        seconds.update(given.items())
        times = PassTimes({name: s / len(chunks) for name, s in seconds.items()}, self.hop_seconds)
        return changed(dag, chunks, lambda node: replace(node, times=times))
