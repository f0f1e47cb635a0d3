"""What `piper-profile measure` does and reports."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from piper.cli import output, plans
from piper.cluster import start_workers
from piper.cluster.pool import Pool
from piper.errors import InputError, several
from piper.ir.plan import Program
from piper.job import Job
from piper.job.tables import LOCAL
from piper.machine import check_devices, local_kind
from piper.progress import progress
from piper.text import bytes_text, facts, seconds_text
from profiles.files import SHIPPED, load_profile, overlay, save_profile
from profiles.format import Figure, Link, Profile, ProfileSection
from profiles.local import LocalProfile
from profiles.measure.kernels import cases_of


class Site(NamedTuple):
    """Where to measure. What is None follows from the job and the machine."""

    address: str | None = None
    ranks: int | None = None
    nodes: int | None = None
    device: str | None = None


def measure_machine(
    job: Job | None, base_name: str | None, out: Path | None, site: Site
) -> output.Report:
    base = load_profile(base_name) if base_name not in (None, LOCAL) else None
    with contextlib.ExitStack() as stack:
        # A cluster says what its devices are, so its workers start before the job is compiled.
        pool = None if site.address is None else stack.enter_context(_cluster(job, site))
        kind = pool.device_type if pool else site.device or local_kind()
        if base and base.device.kind != kind:
            raise InputError(
                f"--base {base_name} is of {base.device.name}, a {base.device.kind} device, but "
                f"this machine computes on {kind}. Measure on that hardware, or leave --base out."
            )
        programs = [_compiled(job, kind)] if job else []
        if site.ranks and not pool:
            check_devices(site.ranks, kind)
            pool = stack.enter_context(start_workers(site.ranks, launcher="spawn", device=kind))
        with progress("Measuring") as task:
            measured = LocalProfile(kind, fresh=True).covering(programs, pool, task.advance)
    profile = laid_over(base, measured) if base else measured
    if out is not None:
        save_profile(profile.model_copy(update={"name": out.stem}), out)
    data = {"base": base_name, "out": out, **_data(measured, programs)}
    rows = {**_rows(measured, data), "written": str(out or "only the cache; see --out")}
    return output.Report(data, [f"Measured: {measured.device.name}", facts(rows)])


def _cluster(job: Job | None, site: Site) -> Pool:
    ranks = site.ranks or (job and (job.cluster.devices or job.fixed_strategy().devices))
    if not ranks:
        raise InputError("Say how much of the cluster to measure: give a job, or --ranks.")
    per_node = job.cluster.devices_per_node if job else None
    if site.nodes:
        per_node, rest = divmod(ranks, site.nodes)
        if rest:
            raise InputError(f"--nodes {site.nodes} does not divide {ranks} ranks. Give --ranks.")
    with progress(f"Starting {several(ranks, 'worker')}"):
        return start_workers(
            ranks, address=site.address, device=site.device, devices_per_node=per_node
        )


def _compiled(job: Job, kind: str) -> Program:
    """A model that names no type gets the one in which such a device trains it."""
    if not job.model.dtype and not job.model.function:
        # Any name but local's stands for a GPU.
        dtype = "fp32" if kind == "cpu" else job.changed(cluster={"profile": SHIPPED[0]}).dtype
        job = job.changed(model={"dtype": dtype})
    return plans.compiled(job, job.fixed_strategy())[1]


def laid_over(base: Profile, measured: Profile) -> Profile:
    """`base` with what was timed. Whatever was not timed stays."""
    device = _observed(measured.device)
    if base.curves:
        # The base's curves are shares of its own peak rates, so those have to stay.
        rate = device.pop("memory_bytes_per_second")
        share = rate.value / base.device.memory_bytes_per_second.value
        device["memory_efficiency"] = Figure(value=share, origin=rate.origin)
    else:
        device["peak_flops"] = measured.device.peak_flops
        device["memory_efficiency"] = measured.device.memory_efficiency
    tables = measured.tables
    changes: dict[str, Any] = {
        "device": device,
        "host": _observed(measured.host),
        "interference": _observed(measured.interference),
        "tables": {
            **_observed(tables),
            "kernels": {key: time for key, time in tables.kernels.items() if time.origin.observed},
            "collectives": tables.collectives,
        },
    }
    if measured.cores:
        changes["cores"] = {"count": measured.cores.count, **_observed(measured.cores)}
    if link := measured.network.inter_node:
        changes["network"] = {
            "devices_per_node": measured.network.devices_per_node,
            "inter_node": _nics(base.network.inter_node, link),
        }
    return overlay(base, changes)


def _nics(base: Link | None, measured: Link) -> dict[str, Any]:
    """The base's curves are shares of a rate, of which a message reaches only its own share."""
    curve = base.curves.get("p2p") if base else None
    rate, share = measured.bytes_per_second, max(curve.efficiency.values()) if curve else 1.0
    return {
        "bytes_per_second": Figure(value=rate.value / share, origin=rate.origin),
        "devices_per_link": measured.devices_per_link,
    }


def _observed(section: ProfileSection) -> dict[str, Any]:
    return {name: got for name, got in section if isinstance(got, Figure) and got.origin.observed}


def _data(profile: Profile, programs: list[Program]) -> dict[str, Any]:
    wanted, timed = cases_of(programs), profile.tables.kernels
    return {
        "device": profile.device.name,
        "kernels": len(wanted),
        "kernels_timed": sum(key in timed and timed[key].origin.observed for key in wanted),
        "collectives": [
            {
                **table.model_dump(include={"op", "ranks", "nodes"}),
                "bytes": int(nbytes),
                "seconds": seconds,
            }
            for table in profile.tables.collectives
            for nbytes, seconds in table.points
        ],
    }


def _rows(profile: Profile, data: dict[str, Any]) -> dict[str, str]:
    device = profile.device
    rates = (f"{name} {rate.value / 1e9:,.0f}" for name, rate in device.peak_flops.items())
    rows = {
        "matmul": f"{', '.join(rates)} GFLOP/s a rank",
        "memory": f"{bytes_text(device.memory_bytes.value)} a rank, "
        f"at {device.memory_bytes_per_second.value / 1e9:,.1f} GB/s",
    }
    for table in profile.tables.collectives:
        (_, least), (nbytes, seconds) = table.points[0], table.points[-1]
        across = f" on {table.nodes} nodes" if table.nodes > 1 else ""
        rows[f"{table.op}, {table.ranks} ranks{across}"] = (
            f"{seconds_text(least)} at least; {bytes_text(nbytes)} take {seconds_text(seconds)}"
        )
    if link := profile.network.inter_node:
        rows["between nodes"] = (
            f"{link.bytes_per_second.value * 8 / 1e9:,.1f} Gbit/s a node, "
            f"{several(link.devices_per_link, 'rank')} to a NIC"
        )
    if data["kernels"]:
        rest = "" if data["kernels_timed"] == data["kernels"] else "; the rest are estimated"
        rows["kernels"] = f"{data['kernels_timed']} of the job's {data['kernels']} timed{rest}"
    return rows
