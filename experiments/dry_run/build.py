"""Compile the stand-in driver against the headers in the wheels of PyTorch's CUDA build."""

import hashlib
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

LIBRARY = "libcuda.so.1"

_SOURCES = Path(__file__).with_name("driver")
_PACKAGES = Path(sysconfig.get_path("platlib"))
# Only Triton's wheel has the compiler's own headers, which the others include.
_HEADERS = ("nvidia/cu13", "nvidia/cudnn", "nvidia/nccl", "triton/backends/nvidia")
_OURS = re.compile(r"(?:__cuda|cuda|cu|cublas|cudnn|nccl)[A-Z]\w*")
# The real libraries answer these without a driver.
_THEIRS = re.compile(r"cuFile|(?:cublas|cudnn|nccl).*Get(?:\w*Version|Property|ErrorString)")


def built_folder() -> Path:
    """The folder of the library, inside this Python's environment. It is built on first use."""
    if not (_PACKAGES / _HEADERS[0]).is_dir():
        sys.exit("This Python lacks PyTorch's build for CUDA 13. Run `make cuda-dry-run`.")
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    for path in [Path(__file__), *sorted(_SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    folder = Path(sys.prefix, "stand-in", digest.hexdigest()[:12])
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (unfinished := Path(scratch, "build")).mkdir()
            _compile(unfinished)
            if not folder.exists():  # another process may have built it meanwhile
                unfinished.rename(folder)
    return folder


def _compile(folder: Path) -> None:
    refusals = folder / "refusals.c"
    refusals.write_text(
        "int refuse(const char *);\n"
        + "".join(
            f'__attribute__((weak)) int {name}(void) {{ return refuse("{name}"); }}\n'
            for name in sorted(_called())
        )
    )
    command = [os.environ.get("CC", "cc"), "-O1", "-Wall", "-Werror", "-shared", "-fPIC"]
    command += [f"-isystem{_PACKAGES / package / 'include'}" for package in _HEADERS]
    command += [f"-Wl,-soname,{LIBRARY},-Bsymbolic", "-o", str(folder / LIBRARY)]
    subprocess.run([*command, *_SOURCES.glob("*.c"), refusals, "-ldl", "-pthread"], check=True)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to(LIBRARY)


def _called() -> set[str]:
    """What PyTorch imports, and the driver's whole interface, in which callers look names up."""
    libraries = (_PACKAGES / "torch/lib").glob("*.so")
    imports = subprocess.check_output(["nm", "-D", "-u", *libraries], text=True)
    header = (_PACKAGES / _HEADERS[0] / "include/cuda.h").read_text()
    names = re.findall(r" U (\w+)", imports) + re.findall(r"CUDAAPI (\w+)\(", header)
    names += re.findall(r"\bcu\w+_v\d\b", header)
    return {name for name in names if _OURS.fullmatch(name) and not _THEIRS.match(name)}
