"""These tests run under the stand-in driver alone: `make cuda-dry-run`."""

import os

import pytest

if "STAND_IN_DEVICES" not in os.environ:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def bench():
    from experiments.dry_run.bench import Bench

    bench = Bench()
    yield bench
    bench.close()
