"""What a pool needs from a launcher."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Site:
    """The ranks of one keeper, the node that it is on, and each rank's device there."""

    ranks: range
    node: int
    devices: tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """Where a pool will run. Its sites hold the ranks in order.

    The driver listens at `listen_at`, which is None if all sites are on its own host. There,
    temporary files go under `scratch`, if that is given.
    """

    sites: Sequence[Site]
    listen_at: str | None = None
    scratch: str | None = None


@dataclass(frozen=True)
class Ending:
    """Why a keeper, or the process that started it, is gone."""

    cause: str
    out_of_memory: bool = False


class Crew(Protocol):
    """Starts keepers, with `boot.start_keeper`, wherever it has room."""

    def reserve(self) -> Layout:
        """Find the devices, or raise an `InputError`."""

    def start(self, invitations: Sequence[dict[str, Any]]) -> None:
        """Start a keeper for each site."""

    def ending(self, site: int, timeout_seconds: float) -> Ending | None:
        """Say what has ended a site's keeper, if that is known within the time."""

    def stop(self) -> None:
        """Release all that is held, also after a `reserve` or `start` that failed."""


def devices_on_node(count: int, gpus: int, first: int = 0) -> tuple[str, ...]:
    """Deal `gpus` devices to `count` ranks in turn; with none, every rank is on the CPU."""
    return tuple(f"cuda:{(first + at) % gpus}" if gpus else "cpu" for at in range(count))
