"""A report's parts, and the one HTML file that holds them with all that they need."""

import base64
import gzip
import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple

import jinja2
from plotly.offline import get_plotlyjs

from piper.files import finite

VERSION = 1


class Tile(NamedTuple):
    """A headline figure. `tone` is "", "good" or "bad"."""

    label: str
    value: str
    note: str = ""
    tone: str = ""


class Cell(NamedTuple):
    """A table sorts by `value`. `colour` puts a swatch first, and `share` draws a bar behind."""

    text: str
    value: float | None = None
    colour: str = ""
    share: float | None = None


@dataclass(frozen=True)
class Table:
    """Rows past the first `shown` are folded away. `name` lets the page's scripts find it."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    shown: int = 10
    name: str = ""


@dataclass(frozen=True)
class Chart:
    """Plotly's traces and layout. Text in them that is not ours must go through `plain`."""

    title: str
    traces: Sequence[Mapping[str, Any]]
    layout: Mapping[str, Any]
    height: int = 320


@dataclass(frozen=True)
class Timelines:
    """What `timelines.js` draws."""

    data: Mapping[str, Any]


@dataclass(frozen=True)
class Columns:
    parts: Sequence["Part"]


Part = str | Table | Chart | Timelines | Columns


class Section(NamedTuple):
    title: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Page:
    """`basis` says whether the figures are simulated or measured; `findings` sum them up."""

    command: str
    basis: str
    title: str
    terms: Sequence[str]
    tiles: Sequence[Tile]
    findings: Sequence[str]
    sections: Sequence[Section]

    def html(self) -> str:
        drawn: list[Any] = []

        def register(part: Chart | Timelines) -> int:
            drawn.append(vars(part))
            return len(drawn) - 1

        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        environment.filters["kind"] = lambda part: type(part).__name__
        environment.filters["cell"] = lambda cell: Cell(cell) if isinstance(cell, str) else cell
        return environment.from_string(_asset("page.html")).render(
            page=self,
            version=VERSION,
            register=register,
            packed=lambda: _packed(drawn),
            style=_asset("page.css"),
            scripts=[get_plotlyjs(), *map(_asset, ("shapes.js", "timelines.js", "page.js"))],
        )


def plain(text: str) -> str:
    """`text` for Plotly, which would read tags and entities in it."""
    return html.escape(text, quote=False).replace("%{", "%&#123;")


def _packed(drawn: list[Any]) -> str:
    """In base 64 no name can end the script that holds it."""
    parts = [part if "data" in part else finite(part) for part in drawn]
    text = json.dumps(parts, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _asset(name: str) -> str:
    return resources.files("piper.report").joinpath("assets", name).read_text(encoding="utf-8")
