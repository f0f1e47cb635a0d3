"""Group parameters into buckets, in order of use, and lay out their buffers at each ZeRO level."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from piper.errors import InputError
from piper.ir.bucket import Bucket, Member
from piper.ir.buffer import Buffer, Operand, Shard, View
from piper.ir.dag import Node, Replication
from piper.ir.instructions import COMPUTE_STREAM
from piper.ir.kernels.graph import Spec
from piper.ir.kernels.precision import master_dtype, packing_of
from piper.ir.model import Model
from piper.lowering.groups import Axis, Groups
from piper.lowering.narrowing import SCALES
from piper.lowering.regions import Region
from piper.lowering.steps import Script

# With no bucket size given, whole layers are gathered until a bucket is as large as DDP's.
_DEFAULT_BYTES = 25 * 2**20
# Matmuls are fastest on operands that start at a multiple of this.
_ALIGNMENT_BYTES = 64
_UNNAMED = Replication("", frozenset(), 0, COMPUTE_STREAM, COMPUTE_STREAM)


@dataclass(frozen=True, eq=False)
class Holding:
    """A bucket on one group of devices. Its buffers not in `resident` are allocated as needed.

    The group holds so many `sets` of its shards.
    """

    bucket: Bucket
    rules: Replication
    axis: Axis
    holders: tuple[int, ...]
    resident: tuple[Buffer, ...]
    sets: int = 1

    @property
    def gathers(self) -> bool:
        return self.bucket.weights not in self.resident

    @property
    def scatters(self) -> bool:
        return self.bucket.gradients is not None and self.bucket.gradients not in self.resident


@dataclass
class _Draft:
    rules: Replication
    axis: Axis
    holders: tuple[int, ...]
    layer: object
    offloaded: bool
    names: list[str] = field(default_factory=list)
    nbytes: int = 0

    def takes(self, nbytes: int, layer: object) -> bool:
        if self.rules.bucket_bytes is not None:
            return self.nbytes + nbytes <= self.rules.bucket_bytes
        return layer == self.layer or (self.rules.zero < 2 and self.nbytes < _DEFAULT_BYTES)


def make_buckets(
    script: Script,
    trained: set[str],
    regions: list[Region],
    groups: Groups,
    tp: int,
    model: Model,
) -> list[list[Holding]]:
    """Each group's holdings. A parameter that several groups hold has the same bucket in each."""
    firsts: dict[str, tuple[Node, Region, object]] = {}
    holders: dict[str, set[int]] = {}
    layer, previous = 0, None
    for region, steps in zip(regions, script.regions, strict=True):
        for step in steps:
            layer += step.node.tags.get("LAYER") != previous
            previous = step.node.tags.get("LAYER")
            for name in step.inputs:
                if name in script.parts:
                    firsts.setdefault(name, (step.node, region, layer))
                    holders.setdefault(name, set()).update(region.holders)
    drafts: list[_Draft] = []
    filling: dict[Hashable, _Draft] = {}
    for name, (node, region, place) in firsts.items():
        part, spec = script.parts[name], script.specs[name]
        axis = part.axis if part else Axis()
        alone = name not in trained or groups.size in (tp, axis.size)
        rules = _rules(node, groups, region, alone)
        offloaded = name in trained and "optimizer" in node.offloads
        kind = (spec.dtype, name in trained, name in script.stored, offloaded)
        key = (region.index, rules, axis, tuple(sorted(holders[name])), kind)
        if key not in filling or not filling[key].takes(spec.nbytes(), place):
            drafts.append(_Draft(rules, axis, key[3], place, offloaded))
            filling[key] = drafts[-1]
        draft = filling[key]
        draft.names.append(name)
        draft.nbytes, draft.layer = draft.nbytes + spec.nbytes(), place
    holdings: list[list[Holding]] = [[] for _ in groups.devices]
    scales = [
        _scales(
            script, [name for name in firsts if name in script.stored and group in holders[name]]
        )
        for group in range(len(groups.devices))
    ]
    for number, draft in enumerate(drafts):
        for group in draft.holders:
            layout = _Layout(script, trained, groups, model, scales[group])
            holdings[group].append(_hold(f"bucket {number}", draft, group, layout))
    return holdings


def _scales(script: Script, names: list[str]) -> dict[str, View]:
    """The scales of a group's narrow weights lie in one buffer. Each starts at 16 bytes."""
    specs = [script.specs[SCALES.format(name)] for name in names]
    ends = [
        *itertools.accumulate(
            (-(-spec.nbytes() // 16) * 16 // spec.dtype.itemsize for spec in specs), initial=0
        )
    ]
    flat = Buffer(
        "scales", Spec((ends[-1],), specs[0].dtype if specs else torch.float32), shared=True
    )
    return {
        n: View(flat, at, spec.sizes()) for n, at, spec in zip(names, ends, specs, strict=False)
    }


def _rules(node: Node, groups: Groups, region: Region, alone: bool) -> Replication:
    """The last `replicate` on the devices of the parameter's first use."""
    devices = groups.devices[region.holders[0]]
    for rules in reversed(node.replications):
        if devices[0] in rules.devices:
            if not groups.equals(region.holders[0], rules.devices):
                break
            return rules
    else:
        if alone and not node.replications:
            return _UNNAMED
    if node.replications:
        raise InputError(
            f"{node.replications[-1].where}: it matches {node.label}, which is placed on other "
            "devices. List the same devices as its place directive."
        )
    raise InputError(
        f"{node.label} is placed on {len(devices)} devices, and their gradients must be summed. "
        "Add a replicate directive that matches it."
    )


class _Layout(NamedTuple):
    script: Script
    trained: set[str]
    groups: Groups
    model: Model
    scales: dict[str, View]


def _hold(name: str, draft: _Draft, group: int, layout: _Layout) -> Holding:
    script, trained, groups, model, scales = layout
    precision = model.precision
    rules, dtype = draft.rules, script.specs[draft.names[0]].dtype
    trains = draft.names[0] in trained
    sets = groups.sets(draft.axis, rules.shard_size)
    zero = rules.zero if sets * draft.axis.size < groups.size and (trains or rules.zero == 3) else 0
    sets, stream = sets if zero else 1, rules.reduce_stream if trains else rules.gather_stream
    replicas = groups.sharing(group, draft.axis, sets, stream) if trains or zero else None
    among = groups.within(group, draft.axis, COMPUTE_STREAM) if draft.axis.size > 1 else None
    members, numel, unit = [], 0, _ALIGNMENT_BYTES // dtype.itemsize
    for parameter in draft.names:
        member = Member(parameter, numel, script.specs[parameter].sizes(), among=among)
        member = replace(
            member, scales=scales.get(parameter), muon=trains and parameter in model.muon
        )
        if part := script.parts[parameter]:
            member = replace(
                member, cut=part.cut, second_cut=part.second_cut, second_ways=part.axis.folds
            )
        members.append(member)
        numel += -(-members[-1].numel // unit) * unit
    ways = replicas.size if replicas and zero else 1
    owned = -(-numel // (ways * unit)) * unit
    resident: list[Buffer] = []

    def buffer(role: str, size: int, kind: torch.dtype, stays: bool = True) -> Buffer:
        on_host = draft.offloaded and role == "master"
        spec = Spec((size // packing_of(kind),), kind)
        made = Buffer(f"{name} {role}", spec, shared=True, on_host=on_host)
        resident.extend([made] * stays)
        return made

    def own(whole: Buffer, role: str) -> Operand:
        if whole not in resident:
            return buffer(f"{role} shard", owned, whole.spec.dtype)
        return Shard(whole, replicas) if replicas and zero else whole

    kept = precision.recipe.dtype if precision.recipe and members[0].scales else dtype
    weights = buffer("weights", owned * ways, kept, zero < 3)
    master = owned_weights = own(weights, "weights")
    gradients = owned_gradients = None
    if trains:
        stays = zero < 2 or rules.keep_grads == "step"
        gradients = buffer("gradients", owned * ways, precision.sum_dtype(dtype), stays)
        owned_gradients = own(gradients, "gradients")
    if kept != dtype or (trains and (master_dtype(dtype) != dtype or draft.offloaded)):
        master = buffer("master", owned, master_dtype(dtype))
    buffers = (weights, owned_weights, master, gradients, owned_gradients)
    primary, copies = group == draft.holders[0], groups.copies(group, draft.axis, sets, stream)
    bucket = Bucket(name, tuple(members), replicas, zero > 0, *buffers, primary, copies)
    return Holding(bucket, rules, draft.axis, draft.holders, tuple(resident), sets)
