"""Start workers with Ray, torchrun or `multiprocessing`, call them, and explain their failures."""

from piper.cluster.pool import Pool
from piper.cluster.start import is_local, start_pool, start_workers
from piper.cluster.torchrun import join_torchrun

__all__ = ["Pool", "is_local", "join_torchrun", "start_pool", "start_workers"]
