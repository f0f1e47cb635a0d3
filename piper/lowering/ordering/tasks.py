"""The DAG written out: one task for each region, microbatch and pass, and what each comes after."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field

from piper.errors import InputError
from piper.ir.dag import Dag, Ordering, Selection
from piper.lowering.flow import Edge
from piper.lowering.regions import Region


@dataclass(eq=False, slots=True)
class PassTask:
    """One pass of a region on one microbatch. With no `region`, a barrier between two slots."""

    region: Region | None
    microbatch: int = 0
    pass_: str = ""
    group: int = -1
    # What it comes after, and the order that says so; None where data does.
    after: list[tuple["PassTask", Ordering | None]] = field(default_factory=list)
    sends: list[tuple[Edge, "PassTask"]] = field(default_factory=list)
    mates: tuple["PassTask", ...] = ()


class TaskGraph:
    def __init__(
        self, dag: Dag, regions: list[Region], edges: list[Edge], trains: bool = True
    ) -> None:
        self.all: list[PassTask] = []
        self._dag, self._regions = dag, regions
        self._matched: dict[frozenset[int], list[Region]] = {}
        self._passes = self._make_tasks(trains)
        for edge in edges:
            for source, target in zip(
                self._passes[edge.source], self._passes[edge.target], strict=True
            ):
                source_task, target_task = source[not edge.forward], target[not edge.forward]
                target_task.after.append((source_task, None))
                if source_task.group != target_task.group:
                    source_task.sends.append((edge, target_task))
        for order in dag.orders if trains else ():
            self._add_order(order)

    def _make_tasks(self, trains: bool) -> list[list[list[PassTask]]]:
        selections = (s for order in self._dag.orders for slot in order.slots for s in slot)
        split = {
            (region.index, microbatch)
            for selection in selections
            if selection.splits_backward
            for region in self._regions_of(selection)
            for microbatch in selection.microbatches
        }
        table: list[list[list[PassTask]]] = [[] for _ in self._regions]
        for region in self._regions:
            for microbatch, group in enumerate(region.groups):
                names = ("F", "BI", "BW") if (region.index, microbatch) in split else ("F", "B")
                passes = [
                    PassTask(region, microbatch, name, group)
                    for name in names
                    if trains or name == "F"
                ]
                for earlier, later in itertools.pairwise(passes):
                    later.after.append((earlier, None))
                table[region.index].append(passes)
                self.all.extend(passes)
        return table

    def _regions_of(self, selection: Selection) -> list[Region]:
        if selection.nodes not in self._matched:
            self._matched[selection.nodes] = [
                r for r in self._regions if r.nodes.start in selection.nodes
            ]
        return self._matched[selection.nodes]

    def _add_order(self, order: Ordering) -> None:
        """Each device takes the slots that have work for it in turn."""
        previous: dict[int, list[PassTask]] = {}
        for slot in order.slots:
            members: dict[int, list[PassTask]] = defaultdict(list)
            for selection in slot:
                for region in self._regions_of(selection):
                    for microbatch in selection.microbatches:
                        for task in self._passes[region.index][microbatch]:
                            if task.pass_ in selection.passes:
                                members[task.group].append(task)
            for group, tasks in members.items():
                earlier = previous.get(group, [])
                if len(earlier) > 2 and len(tasks) > 2:
                    earlier = [PassTask(None, after=[(task, order) for task in earlier])]
                    self.all.extend(earlier)
                for task in tasks:
                    task.after.extend([(before, order) for before in earlier])
                previous[group] = tasks
                if len({*tasks}) == len(slot) > 1 and not any(task.mates for task in tasks):
                    for task in tasks:
                        task.mates = tuple(dict.fromkeys(tasks))

    def deadlock(self, stuck: set[PassTask], devices: list[int]) -> InputError:
        """The error for an order that deadlocks, which shows one cycle among the `stuck` tasks."""
        task, path = next(t for t in self.all if t in stuck), {}
        while task not in path:
            path[task] = next(link for link in task.after if link[0] in stuck)
            task = path[task][0]
        cycle = [(path[t][0], t, path[t][1]) for t in reversed([*path][[*path].index(task) :])]
        start = next((at for at, link in enumerate(cycle) if link[2] is None), 0)
        lines, blamed = [], []
        for order, run in itertools.groupby([*cycle[start:], *cycle[:start]], lambda link: link[2]):
            ends = [task for link in run for task in link[:2] if task.region]
            if order is not None:
                blamed.append(order.where)
                first, last = self._name(ends[0]), self._name(ends[-1])
                lines.append(f"  device {devices[ends[0].group]} runs {first} before {last}")
        fixes = {
            1: "But the second must come first. Swap them, and name each task in one slot only.",
            2: "Swap either pair.",
        }
        head = f"{blamed[0]}: this order deadlocks."
        return InputError(
            "\n".join([head, *lines, fixes.get(len(lines), "Swap any of these pairs.")])
        )

    def _name(self, task: PassTask) -> str:
        tags = [
            *(task.region.tags if task.region else ()),
            *self._dag.microbatch_tags(task.microbatch).items(),
        ]
        return f"{task.pass_}[{', '.join(f'{name}={index}' for name, index in tags)}]"
