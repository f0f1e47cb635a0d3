"""Programs that tests run as drivers: `python launch_drivers.py NAME [ARGUMENT...]`."""

import json
import os
import select
import signal
import socket
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

from piper.cluster import start, start_pool
from piper.errors import InputError
from tests.cluster.launch_hosts import Runner, be_patient, everywhere, survivors


def pretend_gpus(count):
    """Ray's GPUs are logical, so a count is all that it takes. It also saves importing torch."""
    start._local_gpus = lambda needed, device: count


def gpus(host):
    return host.placement.device, host.placement.backend, os.environ["CUDA_VISIBLE_DEVICES"]


def private_folder(pool):
    """The pool's folder, which under a private Ray lies in that Ray's."""
    return str(
        next(
            p for p in reversed(Path(pool.placements[0].store_place).parents) if "piper-" in p.name
        )
    )


def private_ray():
    import ray

    with socket.create_server(("127.0.0.1", 0)) as decoy:
        os.environ["RAY_ADDRESS"] = f"127.0.0.1:{decoy.getsockname()[1]}"
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
        pretend_gpus(2)
        before = dict(os.environ), signal.getsignal(signal.SIGTERM)
        with start_pool(Runner, 2) as pool:
            sockets = psutil.net_connections("tcp")
            children, folder = psutil.Process().children(recursive=True), private_folder(pool)
            report = {
                "placements": everywhere(pool, gpus),
                "listeners": [each.laddr.ip for each in sockets if each.status == "LISTEN"],
                "unchanged": before == (dict(os.environ), signal.getsignal(signal.SIGTERM)),
            }
        report["decoy_called"] = bool(select.select([decoy], [], [], 0)[0])
    # The pool kills its processes' descendants, and does not wait for them to be gone.
    report["left"] = [process.pid for process in survivors(children, seconds=5)]
    report["left"] += [folder] if Path(folder).exists() else []
    report["ray_running"] = ray.is_initialized()
    print(json.dumps(report))


def refusal(size):
    try:
        start_pool(Runner, size, device="cuda").close()
    except InputError as error:
        return str(error)
    return None


def programs_ray(temp_folder):
    # With these and the file, a plain `ray.init` stays on loopback and asks no metadata address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    (Path.home() / "ray_bootstrap_config.yaml").write_text("cluster_name: local\n")
    import ray

    from piper.cluster import ray_actors

    ray_actors._RELEASE_SECONDS = ray_actors._RESERVE_SECONDS = 120.0
    pretend_gpus(0)
    start_pool(Runner, 1).close()  # the private Ray must leave nothing in the way of the next
    ray.init(num_cpus=0, num_gpus=3, include_dashboard=False, _temp_dir=temp_folder)
    report = {"too_many": refusal(4)}
    with start_pool(Runner, 2, device="cuda") as pool:
        report["placements"] = everywhere(pool, gpus)
        while ray.available_resources().get("GPU") != 1:  # Ray's count lags
            time.sleep(0.05)
        with mock.patch.object(ray_actors, "_RELEASE_SECONDS", 0.01):
            report["taken"] = refusal(2)
    report["freed"] = refusal(2) is None
    report["ray_running"] = ray.is_initialized()
    ray.shutdown(wait_for_processes=True)
    print(json.dumps(report))


def stuck(launcher):
    def sleep(host):
        print("asleep", flush=True)
        time.sleep(600)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start without it
    pretend_gpus(0)
    try:
        with start_pool(Runner, 1, launcher=launcher) as pool:
            print(private_folder(pool), flush=True)
            everywhere(pool, sleep)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    be_patient()
    globals()[sys.argv[1]](*sys.argv[2:])
