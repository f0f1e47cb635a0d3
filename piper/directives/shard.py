"""`shard`: expert parallelism."""

from dataclasses import replace

from piper.directives.base import DevicesField, Directive, FilterField, changed, whole_chunks
from piper.directives.fields import Count, Stream
from piper.errors import InputError
from piper.ir.dag import Dag, Sharding
from piper.ir.instructions import COMPUTE_STREAM


class ShardExperts(Directive):
    """Each run of `size` devices, by default all of them, divides the experts among itself."""

    filter: FilterField
    devices: DevicesField
    stream: Stream | None = None
    size: Count | None = None

    def sharding(self, where: str) -> Sharding:
        size = self.size or len(self.devices)
        if len(self.devices) % size:
            raise InputError(f"size {size} does not divide its {len(self.devices)} devices.")
        return Sharding(where, self.devices, size, self.stream or COMPUTE_STREAM)

    def rewrite(self, dag: Dag, where: str) -> Dag:
        sharding, nodes = self.sharding(where), whole_chunks(dag, self.filter)
        return changed(
            dag, nodes, lambda n: replace(n, expert_shardings=(*n.expert_shardings, sharding))
        )
