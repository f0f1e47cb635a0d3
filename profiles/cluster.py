"""A profile's hardware as a job has it."""

import dataclasses
import functools
import math
from numbers import Real
from typing import NamedTuple, Self, get_args

from piper.errors import InputError, suggest
from profiles.fabrics import FABRICS, Fabric
from profiles.format import CollectiveCurve, Figure, Link, Operation, Origin, Profile, nests

GIB = 2**30
# NCCL's collectives over PCIe reach about this share of the rate of a copy to the host.
_OVER_PCIE = CollectiveCurve(
    origin=Origin(kind="assumed"), efficiency={2: 0.5}, latency_seconds=2e-5
)


class Room(NamedTuple):
    """A device's memory: all of it, what tensors cannot have, and what they may fill."""

    total_bytes: int
    context_bytes: int
    workspace_bytes: int
    communicator_bytes: int
    fragmentation_bytes: int
    usable_bytes: int


@dataclasses.dataclass(eq=False, repr=False)
class Cluster:
    """Nodes of a profile's devices. Device `d` is on node `d // devices_per_node`.

    `inter_node_gbps` is in Gbit/s over all NICs of a node. Without it a device keeps the profile's
    share of a NIC, however many devices a node has. Likewise it keeps its share of the main memory,
    unless `host_memory_gib` gives a node's. docs/reference/profiles.md explains the other links.
    """

    profile: Profile
    devices_per_node: int = None  # type: ignore[assignment]
    memory_gib: float | None = None
    inter_node_gbps: float | None = None
    host_memory_gib: float | None = None
    nvlink_domain: int | None = None
    intra_node_gbps: float | None = None
    devices_per_link: int | None = None
    oversubscription: float | None = None
    fabric: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.profile, Profile):
            raise InputError(f"Cluster takes a Profile. Pass load_profile({self.profile!r}).")
        for name in ("memory_gib", "inter_node_gbps", "host_memory_gib", "intra_node_gbps"):
            _check_positive(name, getattr(self, name))
        for name in ("devices_per_node", "nvlink_domain", "devices_per_link"):
            _check_positive(name, count := getattr(self, name), whole=True)
            setattr(self, name, count and int(count))
        self.devices_per_node = self.devices_per_node or self.profile.network.devices_per_node
        _check_positive("oversubscription", self.oversubscription)
        if self.oversubscription and self.oversubscription < 1:
            raise InputError("oversubscription is at least 1. For a network of 4:1, give 4.")
        if self.fabric is not None and self.fabric not in FABRICS:
            raise InputError(f"There is no fabric {self.fabric!r}. {suggest(self.fabric, FABRICS)}")
        self._check_links()

    def _check_links(self) -> None:
        node, domain = self.devices_per_node, self.nvlink_domain or 1
        if domain > 1 and not self.has_nvlink:
            raise InputError(
                f"nvlink_domain = {domain}, but the devices of profile '{self.profile.name}' have "
                "no NVLink. Leave it out, or start from a profile that has, such as h100."
            )
        if not nests(domain, node):
            raise InputError(
                f"nvlink_domain = {domain} must be a multiple of the {node} devices of a node, or "
                "divide them. Change it or devices_per_node."
            )
        if (self.devices_per_link or 1) > node:
            raise InputError(
                f"devices_per_link = {self.devices_per_link} exceeds the {node} devices of a node. "
                "Lower it, or raise devices_per_node."
            )

    def __repr__(self) -> str:
        return (
            f"Cluster({self.profile.name!r}, devices_per_node={self.devices_per_node}, "
            f"memory_gib={self.memory_gib}, inter_node_gbps={self.inter_node_gbps})"
        )

    @property
    def has_nvlink(self) -> bool:
        return self.profile.device.kind == "cuda" and self.profile.network.nvlink_domain != 1

    @property
    def domain(self) -> int:
        """How many neighbouring devices the fastest link joins."""
        if not self.has_nvlink:
            return self.devices_per_node
        network = self.profile.network
        own = network.nvlink_domain or network.devices_per_node
        if own == network.devices_per_node or not nests(own, self.devices_per_node):
            own = self.devices_per_node
        return self.nvlink_domain or own

    def reach(self, devices: int) -> int:
        """How many neighbours of a job of so many `devices` need no NIC to reach each other.

        A job takes equally many nodes of each rack, if that fills more than half: 64 GPUs of 72.
        """
        node, most = self.devices_per_node, max(self.domain, self.devices_per_node)
        even = (count for count in range(most, most // 2, -node) if devices % count == 0)
        return most if devices <= most else next(even, most)

    def part(self, near: int) -> Self:
        """The cluster as some of a job's devices see it, of which `near` are within reach."""
        node = math.gcd(near, self.devices_per_node) if near > self.devices_per_node else near
        gbps = self.inter_node_gbps and self.inter_node_gbps * node / self.devices_per_node
        domain = math.gcd(self.domain, near) if self.domain < self.devices_per_node else near
        return dataclasses.replace(
            self,
            devices_per_node=node,
            inter_node_gbps=gbps,
            nvlink_domain=domain if self.has_nvlink else None,
            devices_per_link=self.devices_per_link and min(self.devices_per_link, node),
        )

    @property
    def memory_bytes(self) -> int:
        """All the memory of one device."""
        given = self.memory_gib
        return round(given * GIB if given else self.profile.device.memory_bytes.value)

    @property
    def usable_memory_bytes(self) -> int:
        """What tensors may fill on a device that has no communicators."""
        return self.room().usable_bytes

    @property
    def host_memory_bytes(self) -> int | None:
        """The main memory of one node, if that is known."""
        if self.host_memory_gib:
            return round(self.host_memory_gib * GIB)
        each = self.profile.host.memory_bytes
        return round(each.value * self.devices_per_node) if each else None

    @property
    def host_bytes_per_second(self) -> float:
        """The rate of a copy between a device and its host."""
        device = self.profile.device
        if device.kind == "cpu":
            return device.memory_bytes_per_second.value / 2
        if device.host_bytes_per_second is None or self.host_memory_bytes is None:
            raise InputError(
                f"To offload, profile '{self.profile.name}' needs device.host_bytes_per_second "
                "and host.memory_bytes. Add them, or measure it again with piper-profile."
            )
        rate = device.host_bytes_per_second.value
        if self.intra_node_gbps and (self.domain == 1 or not self.has_nvlink):
            rate = min(rate, _rate(self.intra_node_gbps).value)
        return rate / (self.devices_per_link or 1)

    def room(self, communicator_bytes: int = 0) -> Room:
        """How the memory divides on a device whose communicators hold so much."""
        device = self.profile.device
        taken = (round(device.context_bytes.value), round(device.workspace_bytes.value))
        free = max(0, self.memory_bytes - sum(taken) - communicator_bytes)
        usable = int(free * (1 - device.allocator_headroom.value))
        return Room(self.memory_bytes, *taken, communicator_bytes, free - usable, usable)

    def intra_node(self, unbridged: bool = False) -> Link:
        """The link within a domain or, if `unbridged`, the PCIe between the domains of a node."""
        return self._pcie if unbridged else self._fastest_link

    @functools.cached_property
    def _fastest_link(self) -> Link:
        changes: dict[str, object] = {}
        if self.intra_node_gbps and self.domain > 1:
            changes["bytes_per_second"] = _rate(self.intra_node_gbps)
        if self.devices_per_link and not self.has_nvlink:
            changes["devices_per_link"] = self.devices_per_link
        return self.profile.network.intra_node.model_copy(update=changes)

    @functools.cached_property
    def _pcie(self) -> Link:
        rate = self.profile.device.host_bytes_per_second
        if self.intra_node_gbps and self.domain == 1:
            rate = _rate(self.intra_node_gbps)
        if rate is None:
            raise InputError(
                f"An nvlink_domain smaller than a node needs the rate of PCIe. Give profile "
                f"'{self.profile.name}' device.host_bytes_per_second."
            )
        curves = dict.fromkeys(get_args(Operation), _OVER_PCIE)
        return Link(
            bytes_per_second=rate, devices_per_link=self.devices_per_link or 1, curves=curves
        )

    @property
    def fabric_factors(self) -> Fabric:
        """A job's nodes may lie under any switches, so all traffic between them shares uplinks."""
        rate, latency = FABRICS[self.fabric or "infiniband"]
        return Fabric(rate / (self.oversubscription or 1), latency)

    def is_as_profiled(self, across: bool) -> bool:
        """Whether the profile's measurements were taken on these links."""
        if across:
            return not self.inter_node_gbps and self.fabric_factors == Fabric()
        return not self.intra_node_gbps and (self.has_nvlink or (self.devices_per_link or 1) == 1)

    @functools.cached_property
    def as_profiled(self) -> Self:
        """The cluster without the options that only scale its links."""
        return dataclasses.replace(
            self, intra_node_gbps=None, devices_per_link=None, oversubscription=None, fabric=None
        )

    @property
    def inter_node(self) -> Link:
        """The NICs of one node of this cluster."""
        network = self.profile.network
        link = network.inter_node
        if self.inter_node_gbps:
            rate = _rate(self.inter_node_gbps)
            link = link or Link(bytes_per_second=rate, devices_per_link=self.devices_per_node)
        elif link:
            scale = self.devices_per_node / network.devices_per_node
            rate = Figure(
                value=link.bytes_per_second.value * scale, origin=link.bytes_per_second.origin
            )
        else:
            raise InputError(
                f"The job spans nodes of {self.devices_per_node} devices, but profile "
                f"'{self.profile.name}' has no link between nodes. Set inter_node_gbps, or raise "
                "devices_per_node."
            )
        return link.model_copy(update={"bytes_per_second": rate})

    def links_per_node(self, link: Link) -> int:
        return math.ceil(self.devices_per_node / link.devices_per_link)


def _rate(gbps: float) -> Figure:
    return Figure.of(gbps * 1e9 / 8, "assumed")


def _check_positive(name: str, value: float | None, whole: bool = False) -> None:
    if value is None:
        return
    number = isinstance(value, Real) and not isinstance(value, bool)
    if not number or not 1e-9 <= value <= 1e9 or (whole and value != int(value)):
        kind = "whole number" if whole else "number"
        raise InputError(f"{name} must be a positive {kind} up to 1e9, not {value!r}.")
