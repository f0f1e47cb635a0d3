"""The memory that a point's communicators leave to tensors."""

from typing import Any

from piper.ir.traffic import Use
from profiles import Cluster
from profiles.collectives import Spread
from profiles.communicators import communicator_bytes
from tune.estimates.teams import Teams
from tune.estimates.timing import stream_of

_COLLECTIVES = Use(collectives=True)
_LIGHT = Use(collectives=True, light=True)


def usable_memory_bytes(cluster: Cluster, point: Any, teams: Teams) -> int:
    """On an inner rank of the pipeline, which has the most."""
    apart = point["zero"] == 3 and stream_of(point, "gather") != stream_of(point, "reduce")
    replicas = [teams.dp, teams.expert_dp] if point["ep"] > 1 else [teams.dp]
    used: list[tuple[Use, Spread]] = [
        (_COLLECTIVES, teams.tp),
        (Use(collectives=True, all_to_all=True), teams.ep),
        *[(_COLLECTIVES, team) for team in replicas] * (1 + apart),
        # Tensor parallelism leaves norms whole, which are small, and routers, which are not.
        *[(_COLLECTIVES if point["ep"] > 1 else _LIGHT, teams.tp)] * (1 + apart),
        # The step's totals.
        (_LIGHT, teams.pp),
        *[(Use(sends=True), teams.pp), (Use(receives=True), teams.pp)] * min(point["pp"] - 1, 2),
    ]
    figures = cluster.profile.network.communicator
    held = sum(
        communicator_bytes(figures, use, team.per_node - 1, team.ranks - team.per_node)
        for use, team in used
        if team.ranks > 1
    )
    return cluster.room(round(held)).usable_bytes
