"""The GPUs that the stand-in answers for, and the environment that puts a process on them."""

import os
from dataclasses import dataclass
from pathlib import Path

from experiments.dry_run.build import LIBRARY, built_folder
from profiles import load_profile

_H100 = load_profile("h100")
_HERE = Path(__file__).parent
_IMPORTED = f"{_HERE / 'site'}{os.pathsep}{_HERE.parents[1]}"


@dataclass(frozen=True)
class Machine:
    """`capability` is 90 for H100s or 80 for A100s. Each process writes its log into `logs`.

    A communicator holds a sixteenth of `collective_bytes` from the start. From its first collective
    it holds a sixteenth for each of its blocks, of which it has 16 unless it is given fewer. Its
    first message to a peer takes half of `peer_bytes`, and so does its first from that peer.
    """

    devices: int = 4
    capability: int = 90
    memory_bytes: int = 80 * 2**30
    context_bytes: int = round(_H100.device.context_bytes.value)
    collective_bytes: int = round(_H100.network.communicator.collective_bytes.value)
    peer_bytes: int = round(_H100.network.communicator.peer_bytes.value)
    logs: Path | None = None

    def environment(self) -> dict[str, str]:
        folder = built_folder()
        paths = {"LD_PRELOAD": folder / LIBRARY, "LD_LIBRARY_PATH": folder, "PYTHONPATH": _IMPORTED}
        settings = {f"STAND_IN_{k.upper()}": str(v) for k, v in vars(self).items() if v is not None}
        return {
            **os.environ,
            **{name: _prepended(name, path) for name, path in paths.items()},
            **settings,
            "TRITON_LIBCUDA_PATH": str(folder),
            # Tuning by made-up times must not reach the caches that a real GPU would read.
            "TRITON_CACHE_DIR": str(folder.parent / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }


def _prepended(variable: str, path: object) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))
