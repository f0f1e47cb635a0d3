"""Kinds of network between nodes. A profile's curves are those of InfiniBand."""

from typing import NamedTuple


class Fabric(NamedTuple):
    """Factors on the rate that traffic reaches, and on its latency."""

    rate: float = 1.0
    latency: float = 1.0


# docs/reference/profiles.md has the measurements behind these.
FABRICS = {
    "infiniband": Fabric(),
    "roce": Fabric(),
    "efa": Fabric(0.9, 2.0),
    "ethernet": Fabric(0.85, 10.0),
    "omni-path": Fabric(0.22),
}
