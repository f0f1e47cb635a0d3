"""From a strategy to its directives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from piper.directives.stages import balanced_layers, check_stage_count, stage_of_chunks
from piper.errors import InputError
from piper.ir.model import Model
from piper.schedules.families import Pipeline, build
from piper.schedules.strategy import Strategy
from piper.schedules.streams import STREAM_USES

Raw = dict[str, Any]

_MODULE_TAGS = {"attention": "ATTN", "mlp": "MLP", "experts": "EP"}
_ZERO_KEYS = (None, "shard_optimizer", "shard_grads", "shard_params")


def require_experts(model: Model, name: str, degree: int | None) -> None:
    if (degree or 1) > 1 and not model.count("EP"):
        raise InputError(
            f"{name} = {degree}, but the model has no experts. Set {name} = 1, or mark them "
            "with piper.annotate('EP')."
        )


def expand(strategy: Strategy, model: Model) -> list[Raw]:
    for name in ("ep", "etp"):
        require_experts(model, name, getattr(strategy, name))
    if strategy.tp > 1 and not model.count("TP"):
        raise InputError(
            f"tp = {strategy.tp}, but the model has no module named like an attention or an MLP. "
            "Set tp = 1, or mark those with piper.annotate('TP')."
        )
    check_stage_count(model, strategy.pp, spare=2 if strategy.stage_layers else 0)
    pipeline = build(strategy.schedule, strategy.pp, strategy.microbatches, strategy.virtual_stages)
    groups = strategy.mesh.stages().tolist()
    cut = stages(strategy, model, pipeline.stages)
    return [
        cut,
        split(strategy),
        *_places(strategy, pipeline, groups),
        *(
            d
            for group in enumerate(groups)
            for d in _parallelism(strategy, model, pipeline, *group)
        ),
        *_context(strategy),
        *savings(strategy, model, pipeline.stages, pipeline.ranks, cut["layers"]),
        *orders(pipeline),
    ]


def stages(strategy: Strategy, model: Model, count: int) -> Raw:
    layers = strategy.stage_layers or balanced_layers(model, count)
    if len(layers) != count:
        raise InputError(
            f"stage_layers has {len(layers)} entries, but there are {count} stages. Give one for "
            "each."
        )
    return {"op": "stages", "layers": list(layers)}


def split(strategy: Strategy) -> Raw:
    return {
        "op": "split",
        "filter": {},
        "dim_name": "MB",
        "num_microbatches": strategy.microbatches,
    }


def orders(pipeline: Pipeline) -> Iterator[Raw]:
    for slots in pipeline.slots:
        filters = [[{"PP": s, "MB": mb, "PASS": pass_} for s, mb, pass_ in slot] for slot in slots]
        yield {"op": "order", "filters": filters}


def recompute_modes(strategy: Strategy, count: int, ranks: Sequence[int]) -> tuple[str, ...]:
    """A list has one mode for each stage or, failing that, for each pipeline rank."""
    modes = strategy.recompute
    if isinstance(modes, str):
        return (modes,) * count
    if len(modes) == strategy.pp != count and ranks:
        return tuple(modes[rank] for rank in ranks)
    if len(modes) != count:
        raise InputError(
            f"recompute has {len(modes)} entries, but there are {count} stages. Give one for each."
        )
    return modes


def savings(
    strategy: Strategy, model: Model, count: int, ranks: Sequence[int], cuts: Sequence[int]
) -> Iterator[Raw]:
    """What is recomputed, offloaded and reserved. `cuts` are each stage's layers, if known."""
    layers = _layers_of_stages(model, count, cuts)
    yield from _recomputes(strategy, model, count, ranks, layers)
    for name in (name for name in strategy.recompute_modules if name in _MODULE_TAGS):
        if not model.count(tag := _MODULE_TAGS[name]):
            raise InputError(
                f"recompute_modules has {name}, but the model has no module named like that. Take "
                f"it out, or mark those with piper.annotate('{tag}')."
            )
        yield {"op": "recompute", "filter": {tag: "*"}, "mode": "full"}
    every = {"LAYER": "*"} if model.count("LAYER") else {}
    if ops := [name for name in strategy.recompute_modules if name not in _MODULE_TAGS]:
        yield {"op": "recompute", "filter": every, "ops": ops}
    if "optimizer" in strategy.offload:
        yield {"op": "offload", "filter": {}, "what": "optimizer"}
    if "activations" in strategy.offload and strategy.offload_layers != 0:
        some = _some(layers, range(count), strategy.offload_layers, 1) or {"LAYER": "*"}
        stream = _streams(strategy)["offload"]
        yield {"op": "offload", "filter": some, "what": "activations", "stream": stream}
    if strategy.reserved_sms:
        yield {"op": "reserve_sms", "filter": {}, "count": strategy.reserved_sms}


def _layers_of_stages(model: Model, count: int, cuts: Sequence[int]) -> dict[int, list[int]]:
    found: dict[int, dict[int, None]] = defaultdict(dict)
    if (len(cuts), sum(cuts)) == (count, model.layers):
        for chunk, stage in zip(model.chunks, stage_of_chunks(model, cuts), strict=True):
            if (layer := chunk.tag("LAYER")) is not None:
                found[stage][layer] = None
    return {stage: [*layers] for stage, layers in found.items()}


def _some(
    layers: dict[int, list[int]], stages: Iterable[int], first: int | None, every: int
) -> Raw:
    """A filter for every so many of these stages' `first` layers. It is empty if that is all."""
    if first is None and every == 1:
        return {}
    if not layers:
        raise InputError("The model has no repeated layers to count. Leave the number out.")
    own = (layer for stage in stages for layer in layers.get(stage, [])[:first])
    return {"LAYER": [layer for layer in own if (layer + 1) % every == 0]}


def _recomputes(
    strategy: Strategy, model: Model, count: int, ranks: Sequence[int], layers: dict[int, list[int]]
) -> Iterator[Raw]:
    modes = recompute_modes(strategy, count, ranks)
    # The head's backward pass follows its forward at once, so running it again would save nothing.
    every = {"LAYER": "*"} if model.count("LAYER") else {}
    for mode in ("selective", "full"):
        if chosen := [stage for stage in sorted(layers) or range(count) if modes[stage] == mode]:
            some = _some(layers, chosen, strategy.recompute_layers, strategy.recompute_every)
            if some != {"LAYER": []}:
                yield {"op": "recompute", "filter": {"PP": chosen, **every, **some}, "mode": mode}


def _places(strategy: Strategy, pipeline: Pipeline, devices: list[list[int]]) -> Iterator[Raw]:
    stream = {"stream": strategy.streams["pp"]} if "pp" in strategy.streams else {"lanes": True}
    for stage, home in enumerate(pipeline.homes):
        for rank, microbatches in home.items():
            some = {"MB": list(microbatches)} if len(home) > 1 else {}
            yield {
                "op": "place",
                "filter": {"PP": stage, **some},
                "devices": devices[rank],
                **stream,
            }


def _streams(strategy: Strategy) -> dict[str, str]:
    return {kind: use.default for kind, use in STREAM_USES.items()} | {**strategy.streams}


def _context(strategy: Strategy) -> Iterator[Raw]:
    if strategy.cp > 1:
        options = {"exchange": strategy.cp_exchange, "stream": _streams(strategy)["cp"]}
        yield {"op": "shard_context", "filter": {}, "size": strategy.cp, **options}


def _parallelism(
    strategy: Strategy, model: Model, pipeline: Pipeline, rank: int, devices: list[int]
) -> Iterator[Raw]:
    """A directive holds for those of its matches that are placed on its devices."""
    streams = _streams(strategy)
    held = [stage for stage, home in enumerate(pipeline.homes) if rank in home]
    if len(devices) > 1:
        yield {
            "op": "replicate",
            "filter": {"PP": held},
            "devices": devices,
            **_replication(strategy, streams),
        }
    own_etp = strategy.etp not in (None, 1 if strategy.ep > 1 else strategy.tp)
    if strategy.ep > 1 or (own_etp and model.count("EP")):
        options: Raw = {"size": strategy.ep, "stream": streams["ep"]}
        options |= {"tensor_size": strategy.etp} if own_etp else {}
        options |= {"per_node": strategy.ep_per_node} if strategy.ep_per_node else {}
        yield {"op": "shard", "filter": {"EP": "*"}, "devices": devices, **options}
    if strategy.tp > 1:
        options = {
            "size": strategy.tp,
            "stream": streams["tp"],
            "sequence_parallel": strategy.sequence_parallel,
        }
        yield {"op": "shard_tensor", "filter": {"TP": "*"}, "devices": devices, **options}


def _replication(strategy: Strategy, streams: dict[str, str]) -> Raw:
    options: Raw = {"reduce_stream": streams["reduce"], "gather_stream": streams["gather"]}
    if strategy.bucket_mib is not None:
        options["bucket_size"] = strategy.bucket_mib
    options.update(dict.fromkeys(map(str, _ZERO_KEYS[1 : strategy.zero + 1]), True))
    if strategy.zero and strategy.dp_shard:
        options["shard_size"] = strategy.dp_shard * strategy.cp * strategy.tp
    if strategy.zero == 3:
        options.update(prefetch=strategy.prefetch, keep_params=strategy.reshard)
    if strategy.zero >= 2 and strategy.reshard == "step":
        options["keep_grads"] = "step"
    return options
