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
    start._visible_gpus = lambda: count


def placement(host):
    return host.seat.device, host.seat.backend, os.environ["CUDA_VISIBLE_DEVICES"]


def private_folders(pool):
    """The pool's folder, and that of the private Ray."""
    commands = [child.cmdline() for child in survivors(psutil.Process().children())]
    rays = [command[3] for command in commands if any("janitor.py" in word for word in command)]
    return [str(Path(pool.seats[0].store_place).parent), *rays]


def private_ray():
    import ray

    with socket.create_server(("127.0.0.1", 0)) as decoy:
        os.environ["RAY_ADDRESS"] = f"127.0.0.1:{decoy.getsockname()[1]}"
        os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
        pretend_gpus(2)
        before = dict(os.environ), signal.getsignal(signal.SIGTERM)
        with start_pool(Runner, 2) as pool:
            sockets = psutil.net_connections("tcp")
            children, folders = psutil.Process().children(recursive=True), private_folders(pool)
            report = {
                "placements": everywhere(pool, placement),
                "listeners": [each.laddr.ip for each in sockets if each.status == "LISTEN"],
                "unchanged": before == (dict(os.environ), signal.getsignal(signal.SIGTERM)),
            }
        report["decoy_called"] = bool(select.select([decoy], [], [], 0)[0])
    report["left"] = [process.pid for process in survivors(children)]
    report["left"] += [folder for folder in folders if Path(folder).exists()]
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
        report["placements"] = everywhere(pool, placement)
        while ray.available_resources().get("GPU") != 1:  # Ray's count lags
            time.sleep(0.05)
        with mock.patch.object(ray_actors, "_RELEASE_SECONDS", 0.0):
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
            print(json.dumps(private_folders(pool)), flush=True)
            everywhere(pool, sleep)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    be_patient()
    globals()[sys.argv[1]](*sys.argv[2:])
