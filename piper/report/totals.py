"""The time of each operation over a step, and where two steps differ most."""

from collections.abc import Sequence
from dataclasses import dataclass

from piper.ir.timeline import Span
from piper.report.catalogue import Catalogue, Operation
from piper.report.kinds import COMPUTE_KINDS, KINDS
from piper.report.page import Cell, Chart, Columns, Section, Table
from piper.report.provenance import citations_text
from piper.report.recording import Recording
from piper.text import seconds_text

SIMULATED_COLOUR, MEASURED_COLOUR = "#a9b8d0", "#27405f"
MOST_ROWS = 50
_ROUNDING_SECONDS = 1e-8


@dataclass
class Total:
    """`microbatch` is the first that the operation ran for. Waits for peers do not count."""

    microbatch: int | None = None
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


def totals(catalogue: Catalogue, spans: Sequence[Span]) -> dict[Operation, Total]:
    found: dict[Operation, Total] = {}
    for span, operation, microbatch in catalogue.working(spans):
        total = found.get(operation) or found.setdefault(operation, Total(microbatch))
        total.add(span.end - span.start - span.waited)
    return found


def name_cell(operation: Operation) -> Cell:
    return Cell(operation.name, colour=KINDS[operation.kind].colour)


def seconds_cell(seconds: float, share: float | None = None) -> Cell:
    return Cell(seconds_text(seconds), seconds, share=share)


def signed_cell(seconds: float, largest: float) -> Cell:
    text = f"{'+' if seconds > 0 else '−'}{seconds_text(abs(seconds))}"
    text = text if abs(seconds) >= _ROUNDING_SECONDS else "0"
    return Cell(text, seconds, share=abs(seconds) / (largest or 1.0))


def directives_text(catalogue: Catalogue, operation: Operation, total: Total) -> str:
    """Without slots, which differ from one microbatch to the next."""
    cited = dict.fromkeys(each._replace(slot=0) for each in operation.cited(total.microbatch))
    return citations_text(catalogue.program, cited)


def operation_rows(
    catalogue: Catalogue, recordings: Sequence[Recording]
) -> list[dict[str, object]]:
    timed = {
        recording.title.lower(): totals(catalogue, recording.spans) for recording in recordings
    }
    rows: list[dict[str, object]] = []
    for operation in catalogue:
        own = {title: found.get(operation, Total()) for title, found in timed.items()}
        most = max(own.values(), key=lambda total: total.count)
        rows.append(
            {
                "devices": catalogue.group_title(operation.plan),
                "stream": operation.stream,
                "operation": operation.name,
                "kind": operation.kind,
                "modules": operation.modules_text,
                "directives": directives_text(catalogue, operation, most),
                "work": catalogue.work_text(operation),
                "count": most.count,
                **{f"{title}_seconds": total.seconds for title, total in own.items()},
            }
        )
    return rows


@dataclass(frozen=True)
class Difference:
    operation: Operation
    simulated: Total
    measured: Total

    @property
    def seconds(self) -> float:
        return self.measured.seconds - self.simulated.seconds


def differences(
    catalogue: Catalogue, simulated: Recording, measured: Recording
) -> list[Difference]:
    """Largest first. Operations of one name on the same devices count as one."""
    before, after = totals(catalogue, simulated.spans), totals(catalogue, measured.spans)
    found: dict[tuple[int, str], Difference] = {}
    for operation, total in after.items():
        empty = Difference(operation, Total(), Total(total.microbatch))
        sums = found.setdefault((operation.plan, operation.name), empty)
        if predicted := before.get(operation):
            sums.simulated.add(predicted.seconds, predicted.count)
        sums.measured.add(total.seconds, total.count)
    return sorted(found.values(), key=lambda difference: -abs(difference.seconds))


def differences_section(catalogue: Catalogue, found: Sequence[Difference]) -> Section:
    computing = [each for each in found if each.operation.kind in COMPUTE_KINDS]
    talking = [each for each in found if each.operation.kind not in COMPUTE_KINDS]
    halves = {"Compute": computing, "Communication": talking}
    halves = {title: half for title, half in halves.items() if half}
    return Section(
        "Simulated beside measured",
        [
            "Times are sums over one step, less the waits for other groups of devices. A measured "
            "collective still holds its wait for the slowest device of its own group.",
            Columns([_by_kind(catalogue, title, half) for title, half in halves.items()]),
            *(_table(catalogue, f"{t} that differs most", half) for t, half in halves.items()),
        ],
    )


def _by_kind(catalogue: Catalogue, title: str, found: Sequence[Difference]) -> Chart:
    kinds = [kind for kind in KINDS if any(each.operation.kind == kind for each in found)]
    traces = []
    for name, colour in (("simulated", SIMULATED_COLOUR), ("measured", MEASURED_COLOUR)):
        sums = dict.fromkeys(kinds, 0.0)
        for each in found:
            sums[each.operation.kind] += getattr(each, name).seconds / len(catalogue.groups)
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "name": name,
                "y": [KINDS[kind].title for kind in kinds],
                "x": [seconds * 1e3 for seconds in sums.values()],
                "text": [*map(seconds_text, sums.values())],
                "marker": {"color": colour},
                "hoverinfo": "name+text",
            }
        )
    layout = {"xaxis": {"ticksuffix": " ms"}, "yaxis": {"autorange": "reversed"}}
    return Chart(f"{title} of the mean device", traces, layout, 90 + 46 * len(kinds))


def _table(catalogue: Catalogue, title: str, found: Sequence[Difference]) -> Table:
    rows: list[list[Cell | str]] = []
    for each in found[:MOST_ROWS]:
        simulated, measured = each.simulated.seconds, each.measured.seconds
        ratio = measured / simulated if simulated else float("inf")
        rows.append(
            [
                name_cell(each.operation),
                catalogue.groups[each.operation.plan],
                directives_text(catalogue, each.operation, each.measured),
                Cell(f"{each.measured.count:,}", each.measured.count),
                seconds_cell(simulated),
                seconds_cell(measured),
                signed_cell(each.seconds, abs(found[0].seconds)),
                Cell(f"{ratio:,.2f}×" if simulated else "-", min(ratio, 1e9)),
            ]
        )
    headings = ["operation", "devices", "directives", "runs", "simulated", "measured"]
    return Table(title, [*headings, "difference", "ratio"], rows, 6)
