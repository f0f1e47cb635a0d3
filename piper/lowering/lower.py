"""Lowering, end to end."""

import functools
from dataclasses import replace

from piper.capture.backward.kernels import kernels_of
from piper.errors import InputError
from piper.ir.dag import Dag
from piper.ir.kernels.graph import bind_samples
from piper.ir.model import Model
from piper.ir.plan import Plan, Program
from piper.lowering.degrees import degrees_of
from piper.lowering.emit.state_traffic import StateTraffic
from piper.lowering.emit.templates import Context, Template
from piper.lowering.evaluation import borrowed_buckets
from piper.lowering.flow import follow
from piper.lowering.groups import Groups
from piper.lowering.ordering.sequence import sequences
from piper.lowering.ordering.tasks import PassTask, TaskGraph
from piper.lowering.ordering.timing import run_in_order
from piper.lowering.ordering.units import Item, PassBody
from piper.lowering.regions import Region, find_regions
from piper.lowering.script import write_script
from piper.lowering.state.buckets import make_buckets
from piper.lowering.state.stores import Store


def lower(
    dag: Dag,
    global_batch: int,
    directives: tuple[dict[str, object], ...],
    trained_as: Dag | None = None,
) -> Program:
    """With `trained_as`, the plans only find the loss, on the state of that DAG's plans."""
    model, trains = dag.model, trained_as is None
    regions, groups = find_regions(dag)
    degrees = degrees_of(dag, regions, groups)
    tp, replicas = degrees.tp, groups.size // degrees.tp // degrees.cp
    samples = _samples(model, global_batch, replicas, dag.microbatches)
    script = write_script(dag, regions, groups, samples, degrees)
    flow = follow(model, script)
    if trained_as is None:
        holdings = make_buckets(script, flow.trained, regions, groups, tp, model)
    else:
        holdings = borrowed_buckets(trained_as, script, regions, groups, samples, tp)
        flow = replace(flow, edges=[edge for edge in flow.edges if edge.forward])
    stores = [Store(model, script, held) for held in holdings]
    context = Context(model, script, flow, groups, trains)

    @functools.cache
    def template(region: Region, group: int) -> Template:
        return Template(context, region, group, stores[group])

    @functools.cache
    def cached_pass(region: Region, group: int, name: str) -> PassBody:
        return PassBody(template(region, group).body(name), stores[group].owners)

    def pass_of(task: PassTask) -> PassBody:
        return cached_pass(task.region, task.group, task.pass_)

    tasks = TaskGraph(dag, regions, flow.edges, trains)
    # A forward pass is finished together with the first backward pass that is asked for.
    for task in tasks.all:
        if task.pass_ in ("B", "BI"):
            pass_of(task)
    jobs, stuck = run_in_order(dag, tasks.all, pass_of)
    if stuck:
        raise tasks.deadlock(stuck, [devices[0] for devices in groups.devices])
    plans = tuple(
        _plan(items, group, stores[group], groups, trains)
        for group, items in enumerate(sequences(jobs, groups, pass_of))
    )
    used = {channel for plan in plans for channel in plan.uses}
    channels = tuple(channel for channel in groups.channels.values() if channel in used)
    flops = _flops_per_grain(model) * global_batch // model.grain
    sizes = (replicas, tp, dag.microbatches, samples, flops)
    recipe = model.precision.recipe
    return Program(plans, channels, *sizes, directives, degrees.cp, recipe, model.fallbacks)


def _samples(model: Model, global_batch: int, replicas: int, microbatches: int) -> int:
    pieces = replicas * microbatches
    if global_batch % pieces:
        raise InputError(
            f"The global batch of {global_batch} samples does not divide into {replicas} replicas "
            f"× {microbatches} microbatches. Make it a multiple of {pieces}, or change dp or "
            "microbatches."
        )
    if pieces > 1 and model.mixes_samples:
        raise InputError(
            f"The model mixes the samples of a batch ({model.mixes_samples}), so splitting the "
            "batch would change its result. Use dp = 1 and microbatches = 1, or make the loss a "
            "sum of terms, each a sum over samples divided by something that the inputs decide."
        )
    samples = global_batch // pieces
    if samples % model.grain:
        raise InputError(
            f"The model takes its samples in groups of {model.grain}, but microbatches have "
            f"{samples}. Change dp or microbatches, so that they have a multiple of {model.grain}."
        )
    for guard in model.guards:
        if not guard.bind(b=samples):
            raise InputError(
                f"The model branches on its batch size b: it was captured for {guard.expr}, but "
                f"microbatches have {samples} samples. Remove the branch, or use larger "
                "microbatches."
            )
    return samples


def _plan(items: list[Item], group: int, store: Store, groups: Groups, trains: bool) -> Plan:
    entries = StateTraffic(items, group, store, groups).entries(trains)
    constants = tuple(store.constants.values())
    return Plan(
        devices=groups.devices[group],
        entries=entries,
        buckets=tuple(holding.bucket for holding in store.holdings),
        resident=(
            store.totals,
            *filter(None, [store.scales]),
            *constants,
            *(b for holding in store.holdings for b in holding.resident),
        ),
        constants=constants,
        feeds=tuple(store.feeds.values()),
        microbatches=tuple(sorted({item.microbatch for item in items})),
        loss=store.loss,
        squares=store.squares,
    )


@functools.lru_cache(maxsize=64)
def _flops_per_grain(model: Model) -> int:
    """Forward and backward of the undivided model. As is usual for MFU, the backward pass of
    attention counts twice its forward, without the scores that fused kernels make again."""
    total = 0
    for chunk in model.chunks:
        sources = [model.sources.get(name) for name in chunk.inputs]
        parameters = frozenset(at for at, s in enumerate(sources) if s and s.kind == "parameter")
        flags = (
            tuple(n in model.differentiable for n in names)
            for names in (chunk.inputs, chunk.outputs)
        )
        kernels = kernels_of(bind_samples(chunk.graph, model.grain), parameters, *flags)
        for work in (*kernels.forward.work(), *kernels.backward.work()):
            total += work.flops * 4 // 5 if work.kind == "attention_backward" else work.flops
    return total
