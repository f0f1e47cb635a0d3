"""Pools of long-lived worker processes, each of which hosts one object.

A launcher only starts *keepers*. A keeper starts and watches the workers of one host, and it and
they talk to the driver directly. Nothing here knows of plans, and Ray is imported only when a pool
runs on it.
"""

from piper.cluster.pool import Pool
from piper.cluster.start import is_local, start_pool, start_workers
from piper.cluster.torchrun import join_torchrun

__all__ = ["Pool", "is_local", "join_torchrun", "start_pool", "start_workers"]
