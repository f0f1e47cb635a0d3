"""Measuring on several nodes. Four workers of this host stand for two nodes of two."""

import contextlib
import dataclasses
import json

import pytest
from typer.testing import CliRunner

from piper.cli.profile import app
from piper.cli.profiling import measuring as command
from piper.errors import InputError
from profiles import Cluster, load_profile
from profiles.collectives import lone_group, transfer_cost
from profiles.measure import machine, network
from profiles.measure.layout import Layout


class Spread:
    """A pool whose placements claim to be on `nodes`."""

    def __init__(self, pool, nodes):
        self.size, self.device_type, self.call = pool.size, pool.device_type, pool.call
        placements = zip(pool.placements, nodes, strict=True)
        self.placements = [
            dataclasses.replace(placement, node=node) for placement, node in placements
        ]


def test_groups_cover_both_kinds_of_link():
    layout = Layout(nodes=4, per_node=8, cores=96, threads=12, on_cpu=False)
    groups = [(len(group), layout.span(group)) for group in layout.groups()]
    assert groups == [(2, 1), (4, 1), (8, 1), (2, 2), (16, 2), (4, 4), (32, 4)]
    assert layout._replace(nodes=2, per_node=1).groups() == [(0, 1)]
    assert layout._replace(nodes=1, per_node=1).groups() == []


def test_nodes_must_be_alike(workers):
    with pytest.raises(InputError, match="hold 3, 1 of the 4 ranks"):
        Layout.of(Spread(workers(), (0, 0, 0, 1)))


@pytest.mark.parametrize(
    ("together", "sharers", "rate"), [(0.9, 1, 800), (2.1, 2, 381), (8, 8, 100)]
)
def test_the_slowdown_of_messages_sent_at_once_counts_the_nics(together, sharers, rate):
    class Timed:
        size = 16

        def call(self, method, calls):
            return [together]

    link = network._between_nodes(Timed(), Layout(2, 8, 96, 12, False), 100, 1.0)
    assert (link["devices_per_link"], round(link["bytes_per_second"].value)) == (sharers, rate)


def test_links_within_and_between_nodes_are_measured_apart(workers, tmp_path, monkeypatch, capfd):
    def start(ranks, **options):
        assert (ranks, options["address"], options["devices_per_node"]) == (4, "auto", 2)
        return contextlib.nullcontext(Spread(workers(), (0, 0, 1, 1)))

    monkeypatch.setattr(command, "start_workers", start)
    monkeypatch.setattr(machine.interference, "measure_interference", lambda *_: {})
    monkeypatch.setenv("PIPER_CACHE", str(tmp_path))
    out = tmp_path / "ours.json"
    site = ["--address", "auto", "--ranks", "4", "--nodes", "2"]
    app(["measure", *site, "--out", str(out), "--json"], standalone_mode=False)
    timed = json.loads(capfd.readouterr().out)["collectives"]
    assert {(row["ranks"], row["nodes"]) for row in timed} == {(2, 1), (2, 2), (4, 2)}
    profile, h100 = load_profile(out), load_profile("h100")
    assert profile.network.inter_node.bytes_per_second.origin.kind == "measured"
    mixed = command.laid_over(h100, profile)
    assert mixed.network.inter_node.curves == h100.network.inter_node.curves
    for cluster in (Cluster(profile), Cluster(mixed)):
        assert cluster.devices_per_node == 2
        for row in timed:
            group = lone_group(cluster, row["op"], row["ranks"], row["nodes"])
            cost = transfer_cost(cluster, row["op"], row["bytes"], group)
            assert (cost.total_seconds, cost.extrapolated) == (pytest.approx(row["seconds"]), False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nodes", "2"], "Give --address too"),
        (["--address", "auto", "--ranks", "4"], "Give --out"),
        (["--address", "auto", "--out", "p.json"], "give a job, or --ranks"),
        (["--address", "auto", "--out", "p.json", "--ranks", "5", "--nodes", "2"], "not divide 5"),
        (["--ranks", "999", "--device", "cpu"], "at most 16 ranks"),
    ],
)
def test_a_site_that_cannot_be_is_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "start_workers", None)
    result = CliRunner().invoke(app, ["measure", *options])
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
