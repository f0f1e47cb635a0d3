"""Let evaluation plans read the weights where the training plans keep them."""

from piper.errors import InputError
from piper.ir.dag import Dag
from piper.lowering.degrees import degrees_of
from piper.lowering.flow import follow
from piper.lowering.groups import Groups
from piper.lowering.regions import Region, find_regions
from piper.lowering.script import write_script
from piper.lowering.state.buckets import Holding, make_buckets
from piper.lowering.steps import Script


def borrowed_buckets(
    trained_as: Dag, script: Script, regions: list[Region], groups: Groups, samples: int, tp: int
) -> list[list[Holding]]:
    """The training DAG's buckets, under the same names, for `script` to read."""
    own_regions, own_groups = find_regions(trained_as)
    degrees = degrees_of(trained_as, own_regions, own_groups)
    own = write_script(trained_as, own_regions, own_groups, samples, degrees)
    if own_groups.devices != groups.devices:
        raise _differs("runs on other devices")
    trained = follow(trained_as.model, own).trained
    holdings = make_buckets(own, trained, own_regions, groups, tp, trained_as.model)
    held = [{member.name for h in group for member in h.bucket.members} for group in holdings]
    for region, steps in zip(regions, script.regions, strict=True):
        for name in script.parts.keys() & {name for step in steps for name in step.inputs}:
            if not all(name in held[group] for group in region.holders):
                raise _differs(f"uses {name} on a device that does not hold it")
            if (name in script.stored) != (name in own.stored):
                raise _differs(f"uses {name} in another type")
            if script.parts[name] != own.parts[name]:
                raise _differs(f"divides {name} in another way")
    return holdings


def _differs(how: str) -> InputError:
    return InputError(
        f"In eval mode the model {how}, so the workers cannot evaluate it. Make both modes use the "
        "same parameters, or evaluate a copy that has loaded the trainer's state_dict."
    )
