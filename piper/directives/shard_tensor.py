"""`shard_tensor`: tensor parallelism."""

from dataclasses import replace

from pydantic import StrictBool

from piper.directives.base import changed, whole_chunks
from piper.directives.shard import ShardExperts
from piper.ir.dag import Dag


class ShardTensor(ShardExperts):
    """Each run of `size` devices takes the same data, and divides the region's weights."""

    sequence_parallel: StrictBool = False

    def rewrite(self, dag: Dag, where: str) -> Dag:
        sharding = replace(self.sharding(where), sequence_parallel=self.sequence_parallel)
        nodes = whole_chunks(dag, self.filter)
        return changed(
            dag, nodes, lambda n: replace(n, tensor_shardings=(*n.tensor_shardings, sharding))
        )
