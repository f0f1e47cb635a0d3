"""Inductor changes no result. `PIPER_COMPILE=1` also sends every equivalence test through it."""

import torch

from piper import Strategy
from piper.compiler.compile import compile_subject
from piper.ir import instructions as ir
from piper.training.training import Training
from tests.oracle import sgd, subject_of, tokens


def test_compiled_kernels_give_the_same_steps_and_the_same_dropout(workers):
    subject = subject_of(dropout=0.2)
    directives = compile_subject(subject, Strategy(dp=2, zero=3, microbatches=2)).directives
    found = []
    # Compiling takes seconds for each kernel, so this takes the MLPs and one layer's norms.
    for fused in ([], [{"MLP": "*"}, {"LAYER": 1, "ATTN": "-"}]):
        extra = [{"op": "compile", "filter": filter_} for filter_ in fused]
        program = compile_subject(subject, [*directives, *extra])
        kernels = {i.kernel for i, _ in program.plans[0].flat() if isinstance(i, ir.Compute)}
        draws = [any(op.seed is not None for op in k.graph.ops) for k in kernels if k.compiled]
        assert {*draws} == ({False, True} if fused else set())
        with Training(subject, program, workers(2), optimizer=sgd) as training:
            losses = [training.step(tokens(seed)).loss for seed in range(2)]
            found.append((losses, training.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-9, atol=1e-9)


def test_the_strategy_field_adds_the_directive():
    program = compile_subject(subject_of(), Strategy(compile=True))
    assert {"op": "compile", "filter": {}} in program.directives
    assert any(isinstance(i, ir.Compute) and i.kernel.compiled for i, _ in program.plans[0].flat())
