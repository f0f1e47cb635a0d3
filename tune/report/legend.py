"""What the short names in a table of strategies stand for."""

from collections.abc import Iterable

from tune.candidates import Candidate

_DEGREES = {"pp": "pipeline", "dp": "data", "cp": "context", "tp": "tensor", "ep": "expert"}
_MEANINGS = {
    "etp=": "etp: tensor parallelism inside an expert",
    "zero=1": "zero=1 shards the optimizer's state",
    "zero=2": "zero=2 shards the optimizer's state and the gradients",
    "zero=3": "zero=3 shards the optimizer's state, gradients and weights",
    "dp_shard=": "dp_shard: the replicas that share one set of shards",
    "schedule=auto": "auto: an order of passes that Piper searched",
    "virtual_stages=": "virtual_stages: stages on each GPU",
    "stage_layers=": "stage_layers: layers in each stage",
    "recompute=": "recompute: what the backward pass makes again, in all stages or in each",
    "bucket_mib=": "bucket_mib: MiB of gradients that are reduced together",
    "prefetch=": "prefetch: layers whose weights are gathered ahead",
    "reshard=": "reshard: how long whole weights and gradients are kept",
    "reserved_sms=": "reserved_sms: multiprocessors that are kept for communication",
    "ep_per_node=": "ep_per_node: tokens go to another node once, and are shared out there",
    "mesh_order=": "mesh_order: the axes, from the one whose GPUs are nearest",
    "streams=": "streams: traffic that has a CUDA stream of its own, or shares one",
    "×": "a×3: three stages in a row",
}
MFU = "MFU: the share of peak FLOP/s that the model uses"


def legend(candidates: Iterable[Candidate], figures: bool = True) -> str:
    """Only of what occurs, and of the `figures` in a ranking's columns."""
    rows = [*candidates]
    text = " " + " ".join(str(each.strategy) for each in rows)
    degrees = {name: word for name, word in _DEGREES.items() if f" {name}=" in text}
    parts = [f"{', '.join(degrees)}: {', '.join(degrees.values())} parallelism"] * bool(degrees)
    parts += [meaning for sign, meaning in _MEANINGS.items() if sign in text]
    if figures and not any(each.measured or each.failure for each in rows):
        parts += [MFU, "bubble: idle time"]
    return "; ".join(parts) + "." * bool(parts)
