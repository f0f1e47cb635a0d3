"""One of two ranks that train under PyTorch's pipeline runtime: RANK STORE CSV...

It fails unless every schedule gives the gradients of one process.
"""

import copy
import datetime
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime


def check(rank, file):
    rows = [re.findall(r"(\d+)F(\d+)", row) for row in Path(file).read_text().splitlines()]
    count, microbatches = (1 + max(int(f[at]) for row in rows for f in row) for at in (0, 1))
    own = sorted({int(stage) for stage, _ in rows[rank]})
    torch.manual_seed(0)
    whole = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))
    parts = copy.deepcopy(whole.double())
    x, y = torch.randn(2, 2 * microbatches, 4, dtype=torch.float64)
    nn.functional.mse_loss(whole(x), y).backward()

    # With examples, a stage needs no word from its neighbours on the shapes of messages.
    sample = torch.zeros(2, 4, dtype=torch.float64, requires_grad=True)
    stages = [
        PipelineStage(parts[s], s, count, torch.device("cpu"), sample if s else x[:2], sample)
        for s in own
    ]
    if torch.__version__ < "2.12":
        for stage in stages:  # it would greet a neighbour on its own rank, which Gloo cannot do
            stage._get_init_p2p_neighbors_ops = list
    schedule = _PipelineScheduleRuntime(stages, microbatches, loss_fn=nn.functional.mse_loss)
    schedule._load_csv(file)
    schedule.step(*[x] * (0 in own), target=y if count - 1 in own else None)
    for stage in own:
        for found, wanted in zip(parts[stage].parameters(), whole[stage].parameters(), strict=True):
            torch.testing.assert_close(found.grad, wanted.grad, rtol=1e-12, atol=1e-12)


if __name__ == "__main__":
    number, store, *files = sys.argv[1:]
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(store, 2),
        rank=int(number),
        world_size=2,
        timeout=datetime.timedelta(seconds=240),
    )
    for name in files:
        check(int(number), name)
    dist.destroy_process_group()
