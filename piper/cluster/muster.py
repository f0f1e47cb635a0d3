"""Bring a pool together: invite the keepers, give them their orders, and admit their workers."""

import contextlib
import secrets
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from piper.cluster import boot
from piper.cluster.crew import Crew, Layout
from piper.cluster.door import Door
from piper.cluster.environment import forwarded_environment, warn_of_overrides
from piper.cluster.keeper import Orders, keeper_label
from piper.cluster.line import Line
from piper.cluster.network import host_addresses, serve_store
from piper.cluster.seats import Greeting, assign_seats
from piper.cluster.sources import versions
from piper.errors import InputError, WorkerError
from piper.runtime.placement import RankPlacement, StorePlace

_START_SECONDS = 180.0
_POLL_SECONDS = 0.1


def muster(
    crew: Crew,
    layout: Layout,
    timeout_seconds: float,
    adopt: Callable[[int, socket.socket], None],
    cleanup: contextlib.ExitStack,
) -> list[RankPlacement]:
    """Hand each keeper's and worker's connection to `adopt`, and give the workers' seats.

    `timeout_seconds` is for their communicators. What must outlive them goes on `cleanup`.
    """
    sites, near, key = layout.sites, layout.listen_at is None, secrets.token_hex(32)
    guests, folder = len(sites) + sites[-1].ranks.stop, None
    if near:  # a file serves one host, and needs no port and no name look-up
        folder = str(Path(layout.scratch or tempfile.gettempdir(), f"piper-{secrets.token_hex(8)}"))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    with Door(layout.listen_at, key, guests) as door, contextlib.ExitStack() as unadopted:
        common = {"address": door.address, "key": key, "near": near}
        crew.start(
            [{**common, "site": at, "folder": None if at else folder} for at in range(len(sites))]
        )
        labels = {keeper_label(site): site for site in range(len(sites))}
        keepers = _admit(door, labels, crew, layout, unadopted)
        lines = [Line(connection) for connection in keepers]
        for connection in keepers:
            connection.settimeout(_START_SECONDS)
        try:
            greetings = [line.hear() for line in lines]
            _check_versions(greetings)
            stores = _stores(layout, folder, greetings, cleanup)
            seats = assign_seats(sites, greetings, stores, timeout_seconds)
            if seats[0].device != "cpu":
                warn_of_overrides()
            settings, environment = boot.driver_settings(), forwarded_environment()
            for site, line, address in zip(sites, lines, host_addresses(keepers), strict=True):
                line.tell(Orders([seats[r] for r in site.ranks], settings, environment, address))
        except OSError as error:
            raise WorkerError(f"A host hung up while the workers were starting: {error}.") from None
        ranks = {rank: at for at, site in enumerate(sites) for rank in site.ranks}
        workers = _admit(door, ranks, crew, layout, unadopted)
        unadopted.pop_all()
    for label, connection in zip([*labels, *ranks], keepers + workers, strict=True):
        adopt(label, connection)
    return seats


def _admit(
    door: Door, sites: dict[int, int], crew: Crew, layout: Layout, cleanup: contextlib.ExitStack
) -> list[socket.socket]:
    """Wait for a connection under each label of `sites`, from the site that it maps to."""
    admitted: dict[int, socket.socket] = {}
    waited_seconds = 0.0
    while missing := {site for label, site in sites.items() if label not in admitted}:
        start = time.monotonic()
        for label, connection in door.admit(_POLL_SECONDS).items():
            admitted[label] = cleanup.enter_context(connection)
        if time.monotonic() - start < _POLL_SECONDS:
            continue
        waited_seconds += _POLL_SECONDS
        for site in sorted(missing):
            ending = crew.ending(site, 0)
            if ending or waited_seconds > _START_SECONDS:
                place = layout.sites[site]
                cause = ending.cause if ending else f"no word from it in {_START_SECONDS:g} s"
                raise WorkerError(
                    f"Device {place.ranks[0]} (node {place.node}) did not start: "
                    f"{cause or 'its keeper has ended'}.",
                    place.ranks[0],
                )
    return [admitted[label] for label in sites]


def _stores(
    layout: Layout, folder: str | None, greetings: Sequence[Greeting], cleanup: contextlib.ExitStack
) -> list[StorePlace]:
    if folder is not None:
        return [f"{folder}/store"] * len(greetings)
    store, port = serve_store(str(layout.listen_at))
    cleanup.callback([store].clear)
    return [(greeting.driver_host, port) for greeting in greetings]


def _check_versions(greetings: Sequence[Greeting]) -> None:
    for greeting in greetings:
        for name, theirs in greeting.versions.items():
            if theirs != (ours := versions()[name]):
                raise InputError(
                    f"The host {greeting.host} has {name} {theirs}, but the driver has {name} "
                    f"{ours}. Install the same on every host."
                )
