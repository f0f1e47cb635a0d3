"""Programs for the hosts of `namespaces.py`: `python host_drivers.py NAME [ARGUMENT]`."""

import json
import os
import signal
import socket
import sys
import time
from pathlib import Path

import psutil

from piper.cluster import start_pool
from piper.errors import InputError, WorkerError
from piper.runtime.beacon import position_word
from tests.cluster.launch_hosts import Member, Runner, be_patient, everywhere


def refusal(size, **options):
    try:
        start_pool(Runner, size, **options).close()
    except InputError as error:
        return str(error)
    return None


def whereabouts(host):
    print("hello from", host.placement.rank)
    return (
        host.placement.node,
        host.placement.host,
        socket.gethostname(),
        os.environ["GLOO_SOCKET_IFNAME"],
    )


def gpus(host):
    return host.placement.device, host.placement.backend, os.environ["CUDA_VISIBLE_DEVICES"]


def survey(address):
    """Ends by being killed, with workers on both hosts."""
    sys.path.append(str(Path.cwd()))
    import mine

    from piper.cluster import ray_actors

    ray_actors._RELEASE_SECONDS = ray_actors._RESERVE_SECONDS = 120.0
    be_patient()
    options = {"address": address, "device": "cpu"}
    report = {"wrong_port": refusal(2, address=address.replace("6379", "9"))}
    pool = start_pool(Runner, 4, devices_per_node=2, **options)
    report["whereabouts"] = everywhere(pool, whereabouts)
    report["borrowed"] = everywhere(pool, mine.answer)
    report["too_many"] = refusal(9, **options)
    report["too_wide"] = refusal(5, devices_per_node=5, **options)
    with start_pool(Runner, 2, address=address) as on_gpus:
        report["gpus"] = everywhere(on_gpus, gpus)
    print(json.dumps(report), flush=True)
    everywhere(pool, lambda host: print("asleep") or time.sleep(600))


def step_for_ever(address=None):
    """On Ray the workers meet in Gloo, where the cut strands them. Under torchrun they need not."""

    def step(host):
        position_word()[0] = 5
        print("stepping")  # which the driver relays only once the node agents have reported
        if address:
            import torch.distributed as dist

            dist.barrier()

    options = {"device": "cpu", "address": address, "devices_per_node": 1}
    with start_pool(Member if address else Runner, 2, **options) as pool:
        try:
            while True:
                pool.call("run", [(step,)] * 2, step=lambda rank, at: f"name {at}")
                time.sleep(0.1)
        except WorkerError as error:
            print(json.dumps([error.device, str(error)]), flush=True)
            raise


def attempts():
    """Under torchrun: lose a worker, then a whole rank, and after the restart meet a SIGTERM."""
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    be_patient()
    stops = []
    signal.signal(signal.SIGTERM, lambda *_: stops.append(True))

    def kill_worker(host):
        if host.placement.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    def kill_rank(host):
        if host.placement.rank == 1:
            position_word()[0] = 7
            psutil.Process().parent().parent().kill()
            time.sleep(600)

    for fault in (kill_worker, kill_rank) if first else ():
        try:
            with start_pool(Runner, 2, device="cpu") as pool:
                pool.call("run", [(fault,)] * 2, step=lambda rank, at: f"name {at}")
        except WorkerError as error:
            print(error, flush=True)
    if first:
        sys.exit(1)
    with start_pool(Runner, 2, device="cpu") as pool:
        print(refusal(3), flush=True)
        print("waiting", file=sys.stderr, flush=True)
        while not stops:
            time.sleep(0.05)
        print("saved", pool.call("echo", [(0,), (1,)]), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
