"""The curves of collectives and messages."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from experiments.fit_profiles.fitting import Sample, Values, borrowed, fit, ranges_of
from profiles import Cluster, Profile, overlay
from profiles.collectives import lone_group, transfer_cost
from profiles.format import Origin

OPS = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "p2p")


def fit_collective(
    profile: Profile, link: str, op: Any, rows: pd.DataFrame, source: str
) -> Profile:
    cases = rows[["bytes", "ranks", "nodes", "seconds"]].itertuples(index=False)
    samples = [Sample((size, ranks, nodes), seconds) for size, ranks, nodes, seconds in cases]
    ranges = ranges_of([{"bytes": s.case[0], "ranks": s.case[1]} for s in samples])
    sizes = sorted(set(rows.ranks)) if link == "intra_node" else [2]
    start = {"latency_seconds": 1e-5, "ramp_seconds": 3e-6, "ramp_bytes": 1e5}
    start |= {str(size): 0.8 for size in sizes} | ({} if op == "p2p" else {"hop_seconds": 1e-6})

    def changed(values: Values) -> Profile:
        curve = {name: value for name, value in values.items() if not name.isdigit()}
        efficiency = {name: value for name, value in values.items() if name.isdigit()}
        known = {"origin": Origin(kind="fitted", source=source), "ranges": ranges}
        curves = {op: {**known, "efficiency": efficiency, **curve}}
        return overlay(profile, {"network": {link: {"curves": curves}}})

    def predict(values: Values, cases: Sequence[Sample]) -> list[float]:
        cluster = Cluster(changed(values))
        return [
            transfer_cost(cluster, op, size, lone_group(cluster, op, ranks, nodes)).total_seconds
            for (size, ranks, nodes), _ in cases
        ]

    return changed(fit(f"{profile.name} {link} {op}", samples, start, predict))


def fit_network(profile: Profile, rows: pd.DataFrame, h100: Profile | None) -> Profile:
    """Only H100 nodes were timed on a known fabric, so the others borrow their curves."""
    name = profile.name
    rows = rows.assign(op=rows.op.replace({"alltoall": "all_to_all"}))
    for op in OPS:
        system, source = (f"vidur-{name}-dgx", "vidur") if op == "p2p" else (f"aic-{name}", "aic")
        systems = [system]
        if name == "h100" and op != "p2p":
            systems, source = [system, "h100-10node"], "aic, fabric"
        own = rows[rows.system.isin(systems) & (rows.op == op) & (rows.nodes == 1)]
        if own.empty and h100:
            curves = {op: borrowed(h100.network.intra_node.curves["p2p"], "as h100: vidur")}
            profile = overlay(profile, {"network": {"intra_node": {"curves": curves}}})
        else:
            profile = fit_collective(profile, "intra_node", op, own, source)
    if h100:
        curves = {o: borrowed(c, "fabric") for o, c in Cluster(h100).inter_node.curves.items()}
        # Two of the three pairs of A100 nodes in the tables stay below the rate of a ring.
        curves["all_reduce"] = borrowed(curves["all_reduce"], "fabric", ring_only=name == "a100")
        return overlay(profile, {"network": {"inter_node": {"curves": curves}}})
    systems = ["h100-10node", "aws-p5", "gcp-a3-ultra", "vidur-h100-dgx"]
    across = rows[rows.system.isin(systems) & (rows.nodes > 1)]
    # Between two nodes with one rank each, sendrecv is a message in each direction.
    across = across.assign(
        op=across.op.mask((across.op == "sendrecv") & (across.ranks == 2), "p2p")
    )
    for op in OPS:
        # A reduce-scatter is an all-gather in reverse, and only the latter has small sizes.
        alike = ["all_gather", op] if op == "reduce_scatter" else [op]
        profile = fit_collective(profile, "inter_node", op, across[across.op.isin(alike)], "fabric")
    return profile
