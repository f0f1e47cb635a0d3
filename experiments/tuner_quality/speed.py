"""The wall time and memory of one `piper-tune` command, with all its processes, on a cold cache.

python -m experiments.tuner_quality.speed --model llama3-70b --profile h100 --devices 512 ...
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil

_COMMAND = (sys.executable, "-c", "from piper.cli.entry import tune; tune()")


def main() -> None:
    peak_bytes, cpu_seconds, start = 0, {}, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        command = [*_COMMAND, "--out", f"{folder}/out", *sys.argv[1:]]
        with subprocess.Popen(command, env={**os.environ, "PIPER_CACHE": folder}) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = psutil.Process().children(recursive=True)
                    peak_bytes = max(peak_bytes, sum(one.memory_info().rss for one in family))
                    cpu_seconds.update({one.pid: sum(one.cpu_times()[:2]) for one in family})
                time.sleep(0.25)
        seconds = time.monotonic() - start
    print(
        f"exit status {process.returncode} after {seconds:.1f} s, {sum(cpu_seconds.values()):.0f} "
        f"s of CPU time and {peak_bytes / 1e9:.2f} GB in all processes"
    )


if __name__ == "__main__":
    main()
