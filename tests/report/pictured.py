"""Simulated steps for the tests of pictures, one of them with names that would do harm."""

import functools

import torch

from piper import Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from profiles import Cluster, load_profile
from sim import simulate
from sim.explain.explanation import explain
from tests.oracle import subject_of

MODULES = ["=cmd|' /C calc'!A0", '<img src=x onerror="hacked=1"> \\N &lt; %{x} \x1b[2J"];x->y[z="']
STREAM = '=1+1</script><a href="x"><b>'


class Hostile(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in MODULES:
            self.add_module(name, torch.nn.Linear(512, 512))

    def forward(self, x):
        for layer in self.children():
            x = layer(x).tanh()
        return x.square().mean()


def explained(program, **options):
    return explain(simulate(program, Cluster(load_profile("h100")), timeline=True, **options))


@functools.cache
def step_of(shape=(), **strategy):
    return explained(compile_subject(subject_of(**dict(shape)), Strategy(**strategy)))


@functools.cache
def hostile_step():
    subject = capture_subject(Hostile(), (torch.zeros(2**17, 512, device="meta"),))
    strategy = Strategy(pp=2, microbatches=2, streams={"pp": STREAM})
    return explained(compile_subject(subject, strategy))
