"""Which kernels Piper's ops launch on each generation of GPU."""

import subprocess
import sys

import pytest
import torch

from experiments.dry_run.log import read_logs, recording
from experiments.dry_run.machine import Machine
from piper import ops

ATTENTION = """
import torch
from piper import ops
q, k, v = (
    torch.empty(1, 4096, heads, 128, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
    for heads in (32, 8, 8)
)
options = (None, None, 0.0, True, None)
out, lse = ops.attention(q, k, v, *options)
ops.attention_backward(out, q, k, v, out, lse, *options)
"""


@pytest.mark.parametrize(
    ("capability", "forward", "backward"),
    [
        (90, "cudnn_attention_forward", "cudnn_attention_backward"),
        (80, "flash_fwd_kernel", "flash_bwd_dq_dk_dv"),
    ],
)
def test_attention_takes_the_best_kernel_once_each_way(capability, forward, backward, tmp_path):
    machine = Machine(capability=capability, logs=tmp_path)
    subprocess.run([sys.executable, "-c", ATTENTION], env=machine.environment(), check=True)
    (calls,) = read_logs(tmp_path).values()
    kernels = [call.name for call in calls if call.is_launch]
    assert [sum(part in name for name in kernels) for part in (forward, backward)] == [1, 1]


def test_experts_multiply_in_one_grouped_kernel_without_a_wait():
    rows = torch.empty(32768, 2048, dtype=torch.bfloat16, device="cuda")
    weight, counts = rows.new_empty(128, 2048, 768), rows.new_empty(128, dtype=torch.int64)
    with recording() as calls:
        ops.grouped_mm(rows, weight, counts)
    assert sum("GemmUniversal" in call.name for call in calls) == 1
    assert not [call for call in calls if call.kind == "wait" or "cublas" in call.name]
