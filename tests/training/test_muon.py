"""Muon on divided parameters equals `torch.optim.Muon` in one process."""

import copy
from dataclasses import replace

import pytest
import torch

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.ir.analysis.memory import resting_bytes
from piper.job import load_job
from piper.runtime.update import matrices
from piper.training.optimizers import taken_by_muon, with_muon
from piper.training.training import Training
from profiles import Cluster, load_profile
from sim import simulate
from tests.oracle import MOE, SMALL, assert_trains_like_one_process, subject_of, tokens


def muon(parameters):
    """Under ZeRO, some devices have none of these."""
    taken = [p for name, p in parameters if name.endswith("attn.o.weight")]
    return torch.optim.Muon(taken, lr=0.02, nesterov=False)


class Both(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.parts = [
            torch.optim.Muon([p for _, p in parameters if p.ndim == 2], lr=0.02, ns_steps=3),
            torch.optim.SGD([{"params": [p for _, p in parameters if p.ndim != 2]}], lr=0.1),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()


def in_small_rounds(worker):
    matrices.MUON_ROUND = 1


@pytest.mark.parametrize(
    ("optimizer", "strategy"),
    [
        (Both, Strategy(dp=4, zero=3)),
        (Both, Strategy(dp=2, tp=2, zero=3, microbatches=2)),
        (Both, Strategy(dp=2, tp=2)),
        (Both, Strategy(pp=2, dp=2, microbatches=2, schedule="dualpipe", zero=1)),
        (Both, Strategy(dp=4, zero=2, dp_shard=2, offload=["optimizer"])),
    ],
    ids=str,
)
def test_a_users_muon_is_that_of_one_process(workers, optimizer, strategy):
    subject = subject_of(layers=2, fused_qkv=True, kv_heads=2)
    subject = with_muon(subject, taken_by_muon(optimizer, subject))
    batches = [tokens(seed) for seed in range(3)]
    assert_trains_like_one_process(workers, subject, strategy, batches, optimizer=optimizer)


def job_of(name, **shape):
    keys = {f"model.{key}": value for key, value in shape.items()} | {"model.name": name}
    settings = {"optimizer": "muon", "lr": 0.01, "momentum": 0.9, "global_batch": 8}
    return load_job(None, keys | {f"train.{key}": value for key, value in settings.items()})


def test_a_job_gives_each_expert_to_muon_and_resumes_under_another_strategy(workers, tmp_path):
    job = job_of("tiny", **SMALL | MOE | {"layers": 1, "dtype": "fp64", "balance_loss": 0.0})
    subject = job.subject(real_weights=True)
    twin, batches = (
        copy.deepcopy(subject.module),
        [dict(zip(("input_ids", "labels"), tokens(n), strict=True)) for n in range(3)],
    )
    hidden = [p for name, p in twin.named_parameters() if p.ndim > 1 and "layers" in name]
    slices = [each for p in hidden for each in p.detach().view(-1, *p.shape[-2:])]
    optimizers = [
        torch.optim.Muon(slices, 0.01, 0.01, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in twin.parameters() if p not in {*hidden}], lr=0.01),
    ]
    for batch in batches:
        twin.zero_grad()
        twin(**batch).backward()
        gradients = (each for p in hidden for each in p.grad.view(-1, *p.shape[-2:]))
        for matrix, gradient in zip(slices, gradients, strict=True):
            matrix.grad = gradient
        for optimizer in optimizers:
            optimizer.step()

    def training(**fields):
        program = compile_subject(subject, Strategy(**fields))
        return Training(subject, program, workers(), optimizer=job.optimizer())

    workers().call("apply", [(in_small_rounds,)] * workers().size)
    with training(dp=4, ep=2, zero=3) as first:
        first.step(batches[0])
        first.save(tmp_path)
    with training(dp=2, tp=2, ep=2, zero=1) as second:
        second.load(tmp_path)
        for batch in batches[1:]:
            second.step(batch)
        torch.testing.assert_close(second.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)


def test_the_simulator_counts_muon_s_state_matmuls_and_traffic():
    subject = job_of("llama3-8b", layers=2, seq_len=1024, dtype="bf16").subject(real_weights=False)
    plain = replace(subject, model=replace(subject.model, muon=frozenset()))
    cluster, strategy = Cluster(load_profile("h100")), Strategy(dp=8, zero=3)
    with_it, without = (simulate(compile_subject(s, strategy), cluster) for s in (subject, plain))
    shapes = [sorted(subject.model.sources[name].spec.shape) for name in subject.model.muon]
    saved = resting_bytes(without.program.plans[0]) - resting_bytes(with_it.program.plans[0])
    assert saved == pytest.approx(4 * sum(m * n for m, n in shapes) / 8, abs=100)
    flops = 5 * sum(4 * m * m * n + 2 * m**3 for m, n in shapes) / 8
    added = with_it.plans[0].compute_seconds - without.plans[0].compute_seconds
    assert 500e12 < flops / added < 989e12
    assert with_it.plans[0].exposed_seconds["gather"] > without.plans[0].exposed_seconds["gather"]


def test_devices_without_a_parameter_of_muon_s_take_part(workers):
    subject, batch = subject_of(layers=2, fused_qkv=True, kv_heads=2), tokens(0)
    subject, twin = with_muon(subject, taken_by_muon(muon, subject)), copy.deepcopy(subject.module)
    twin(*batch).backward()
    muon([*twin.named_parameters()]).step()
    program = compile_subject(subject, Strategy(dp=4, zero=3))
    with Training(subject, program, workers(), optimizer=muon) as training:
        training.step(batch)
        torch.testing.assert_close(training.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
