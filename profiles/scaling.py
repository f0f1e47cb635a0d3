"""A profile whose kernels, communication and host each take some multiple of their time."""

from typing import Any, NamedTuple, get_args

from profiles.format import Operation, Profile

_CREDIT = "refined"
_LONGEST_TEXT = 2000


class Scales(NamedTuple):
    """Factors on times: 1.2 is a fifth slower."""

    compute: float = 1.0
    communication: float = 1.0
    host: float = 1.0


def scaled(profile: Profile, scales: Scales, reason: str = "") -> Profile:
    """`profile` with its times multiplied. Each number that changes says so in its origin.

    An origin keeps its kind, since a common factor says nothing new about any one shape or size.
    """
    data = profile.model_dump(mode="json")
    _scale_compute(data, scales.compute)
    _scale_communication(data, scales.communication)
    _scale_times(data["host"], scales.host)
    _scale(data["tables"], "optimizer_seconds_per_parameter", scales.host)
    factors = ", ".join(f"{name} × {factor:.3f}" for name, factor in scales._asdict().items())
    notes = [data["credits"].get(_CREDIT), f"times of {factors} {reason}".strip()]
    data["credits"][_CREDIT] = "; then ".join(filter(None, notes))[-_LONGEST_TEXT:]
    return Profile.model_validate(data)


def _scale_compute(data: dict[str, Any], factor: float) -> None:
    device, curves, tables = data["device"], data["curves"], data["tables"]
    if "matmul" not in curves and device["kind"] == "cpu":
        for dtype in device["peak_flops"]:
            _scale(device["peak_flops"], dtype, 1 / factor)
        on_curves = 1.0
    else:
        # MFU is relative to a GPU's peak, which therefore has to stay.
        curves.setdefault("matmul", {"origin": _assumed(), "efficiency": 1.0})
        on_curves = factor
    for curve in curves.values():
        _scale_times(curve, factor)
        _scale(curve, "efficiency", 1 / on_curves)
    _scale_times(device, factor)
    _scale(device, "memory_efficiency", 1 / factor)
    _scale(device, "strided_elements_per_second", 1 / factor)
    _scale(tables, "optimizer_seconds_per_byte", factor)
    for key in tables["kernels"]:
        _scale(tables["kernels"], key, factor)


def _scale_communication(data: dict[str, Any], factor: float) -> None:
    """A link keeps its rate, so that the factor also holds under `inter_node_gbps`."""
    for link in filter(None, (data["network"]["intra_node"], data["network"]["inter_node"])):
        for op in get_args(Operation):
            curve = link["curves"].setdefault(op, {"origin": _assumed(), "efficiency": {2: 1.0}})
            _scale_times(curve, factor)
            curve["efficiency"] = {at: share / factor for at, share in curve["efficiency"].items()}
            _credit(curve)
    for table in data["tables"]["collectives"]:
        table["points"] = [(nbytes, seconds * factor) for nbytes, seconds in table["points"]]
        _credit(table)


def _scale_times(section: dict[str, Any], factor: float) -> None:
    for key in section:
        if key.endswith("_seconds"):
            _scale(section, key, factor)


def _scale(section: dict[str, Any], key: str, factor: float) -> None:
    """Multiply a figure, or a plain number of a curve."""
    if isinstance(section.get(key), dict):
        section, key = section[key], "value"
    if section.get(key):
        section[key] *= factor
        _credit(section)


def _credit(holder: dict[str, Any]) -> None:
    origin = holder["origin"]
    if not origin["source"].endswith(_CREDIT):
        origin["source"] = f"{origin['source']}, {_CREDIT}".lstrip(", ")[-_LONGEST_TEXT:]


def _assumed() -> dict[str, str]:
    return {"kind": "assumed", "source": ""}
