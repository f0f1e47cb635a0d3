"""Checkpoints: they reshard, PyTorch reads them, and a bad one harms nothing."""

import copy
import errno
import json
import math
import pickle
import resource
import signal

import pytest
import torch
from torch import nn

from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from piper.ir.bucket import Cut, Member
from piper.ir.buffer import Channel
from piper.runtime.parts import OwnedRange
from piper.training.storage import folders
from piper.training.training import Training
from tests.oracle import MOE, sgd, subject_of, tokens, transformer

LLAMA = {"layers": 2, "kv_heads": 2, "tied_embeddings": True}
PIPED = Strategy(pp=2, dp=2, microbatches=2, zero=3)


def adamw(named):
    matrices, rest = ([p for _, p in named if (p.ndim > 1) == kind] for kind in (True, False))
    groups = [{"params": matrices}, {"params": rest, "weight_decay": 0.0, "lr": 0.02}]
    return torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9))


@pytest.fixture
def start(workers):
    def training(strategy, subject=None, optimizer=adamw, **options):
        subject = subject or subject_of(**LLAMA)
        program = compile_subject(subject, strategy)
        return Training(subject, program, workers(), optimizer=optimizer, clip_norm=1, **options)

    return training


def losses(training, count):
    return [training.step(tokens(training.steps)).loss for _ in range(count)]


@pytest.mark.parametrize("cut", [None, Cut(0), Cut(1, outer=3), Cut(2, outer=2)])
def test_the_boxes_of_all_stretches_tile_the_tensor(cut):
    whole = torch.arange(4 * 12 * 8).view(4, 12, 8)
    among, seen = Channel("tp", ((0, 1),), (0,)), torch.zeros_like(whole)
    for part in range(2 if cut else 1):
        values = whole
        if cut:
            values = whole.unflatten(cut.dim, (cut.outer, 2, -1)).select(cut.dim + 1, part)
            values = values.flatten(cut.dim, cut.dim + 1)
        member = Member("w", 0, tuple(values.shape), cut, among)
        for number, flat in enumerate(values.reshape(-1).split(101)):
            stretch = OwnedRange(member, part, number * 101)
            for box in (piece for big in stretch.boxes(flat) for piece in big.split(100)):
                assert box.values.nbytes <= 100 and box.within(whole).equal(box.values)
                box.within(seen).add_(1)
    assert stretch.whole_shape == whole.shape and seen.eq(1).all()


@pytest.mark.parametrize(
    ("shape", "optimizer", "strategies"),
    [
        (LLAMA, adamw, [PIPED, Strategy(tp=2), Strategy()]),
        (
            LLAMA,
            sgd,
            [Strategy(tp=2, dp=2, zero=1), Strategy(pp=2, schedule="dualpipe", microbatches=4)],
        ),
        (LLAMA, torch.optim.NAdam, [Strategy(dp=4, zero=2), PIPED]),
        (LLAMA, torch.optim.Adagrad, [Strategy(), PIPED]),
        (
            {"layers": 2, **MOE, "bias_update_rate": 0.01},
            adamw,
            [Strategy(dp=4, ep=2, zero=3), Strategy(pp=2, dp=2, microbatches=2)],
        ),
    ],
    ids=["adamw", "mirrored sgd", "nadam", "adagrad", "experts"],
)
def test_a_run_that_moves_between_strategies_equals_an_unbroken_one(
    start, tmp_path, shape, optimizer, strategies
):
    subject, found = subject_of(**shape), []
    with start(strategies[0], subject, optimizer) as training:
        expected, weights = losses(training, 2 * len(strategies)), training.state_dict()
    for at, strategy in enumerate(strategies):
        with start(strategy, subject, optimizer) as training:
            if at:
                assert training.load(tmp_path) == {"position": at - 1}
            found += losses(training, 2)
            training.save(tmp_path, notes={"position": at})
            final = training.state_dict()
    assert found == pytest.approx(expected, rel=1e-9)
    torch.testing.assert_close(final, weights, rtol=1e-8, atol=1e-8)


def test_dropout_masters_and_group_settings_resume_exactly(start, tmp_path):
    model = copy.deepcopy(transformer(layers=2, dropout=0.2)).float()
    model.layers[0].requires_grad_(False)
    model.unused = nn.Parameter(torch.randn(3))
    subject = capture_subject(model, tokens(0), compute_dtype=torch.bfloat16)
    with start(PIPED, subject, seed=5) as training:
        losses(training, 2)
        training.save(tmp_path)
        expected, weights = losses(training, 2), training.state_dict()
    assert all(weights[f"layers.0.{n}"].equal(p) for n, p in model.layers[0].named_parameters())
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()

    def other(named):
        optimizer = adamw(named)
        optimizer.param_groups[0].update(lr=1.0, betas=(0.5, 0.5))
        return optimizer

    with start(PIPED, subject, other, seed=6) as training:
        training.load(tmp_path)
        assert (training.steps, losses(training, 2)) == (2, expected)
        torch.testing.assert_close(training.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorchs_own_tools_read_a_checkpoint(start, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    with start(Strategy(tp=2, dp=2, zero=3)) as training:
        losses(training, 1)
        weights, gradients = training.state_dict(), training.gradients()
        training.save(tmp_path / "saved")
    read = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    dcp.load(read, checkpoint_id=tmp_path / "saved")
    torch.testing.assert_close(read, weights, rtol=0, atol=0)
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    for name, gradient in gradients.items():
        torch.testing.assert_close(whole[f"optimizer.state.{name}.exp_avg"], 0.2 * gradient)
        assert whole[f"optimizer.state.{name}.step"] == 1
    sizes = [path.stat().st_size for path in (tmp_path / "saved").glob("__[0-9]*")]
    assert len(sizes) == 4 and max(sizes) < 0.4 * sum(sizes)


def flip_a_weight(folder):
    manifest = json.loads((folder / "piper.json").read_text())
    chunk = [*manifest["model"].values()][-1]["chunks"][-1]
    raw = bytearray((folder / chunk["file"]).read_bytes())
    raw[chunk["start"]] ^= 1
    (folder / chunk["file"]).write_bytes(raw)


def edited(pattern, change):
    def edit(folder):
        path = min(folder.glob(pattern))
        path.write_bytes(change(path.read_bytes()))

    return edit


DAMAGE = [
    (flip_a_weight, "its checksum is wrong"),
    (edited("__1*", lambda raw: raw[:-1]), "is cut short"),
    (lambda folder: min(folder.glob("__2*")).unlink(), "is missing"),
    (edited("piper.json", lambda raw: raw[: len(raw) // 2]), "cut short or damaged"),
    (edited("piper.json", lambda raw: raw.replace(b'"step": 1', b'"step": 3', 1)), "checksum"),
    (edited("piper.json", lambda raw: raw.replace(b'"version": 1', b'"version": 2')), "Upgrade"),
    (lambda folder: (folder / "piper.json").unlink(), "There is no checkpoint"),
]


def test_a_damaged_checkpoint_is_refused_and_changes_nothing(start, tmp_path):
    with start(PIPED) as training:
        losses(training, 1)
        for at in range(len(DAMAGE)):
            training.save(tmp_path / str(at))
        losses(training, 1)
        training.save(tmp_path / "good")
        for at, (damage, cause) in enumerate(DAMAGE):
            damage(tmp_path / str(at))
            with pytest.raises(PiperError, match=cause):
                training.load(tmp_path / str(at))
        after = losses(training, 2)
        training.load(tmp_path / "good")
        assert losses(training, 2) == after


def test_another_models_or_optimizers_checkpoint_is_refused(start, tmp_path):
    with start(Strategy()) as training:
        training.save(tmp_path)
    for subject, optimizer, cause in [
        (subject_of(), adamw, "another model's"),
        (None, sgd, "state of AdamW"),
        (None, torch.optim.AdamW, "different groups"),
    ]:
        with start(Strategy(), subject, optimizer) as training, pytest.raises(PiperError) as caught:
            training.load(tmp_path)
        assert cause in str(caught.value)


def test_momentum_may_be_turned_off_on_resuming(start, tmp_path):
    with start(Strategy(), optimizer=sgd) as training:
        losses(training, 1)
        training.save(tmp_path)
    with start(Strategy(), optimizer=lambda named: torch.optim.SGD(named, lr=0.1)) as training:
        training.load(tmp_path, groups=False)
        losses(training, 1)
        before, _ = training.state_dict(), losses(training, 1)
        after, gradients = training.state_dict(), training.gradients()
    for name, gradient in gradients.items():
        torch.testing.assert_close(after[name], before[name] - 0.1 * gradient)


def test_loading_runs_no_code(start, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with start(Strategy(dp=2, zero=1)) as training:
        losses(training, 1)
        folder = training.save(tmp_path / "saved")
        expected, code = losses(training, 1), pickle.dumps(Marker())
        (folder / ".metadata").write_bytes(code)
        for path in folder.glob("__[0-9]*"):  # each archive starts with a pickle of its own
            path.write_bytes(code[:200] + path.read_bytes()[len(code[:200]) :])
        training.load(folder)
        assert losses(training, 1) == expected and not (tmp_path / "ran").exists()


def limit_files(worker, most_bytes):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if worker.placement.rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, resource.RLIM_INFINITY))


def test_a_save_that_fails_leaves_the_last_one_whole(start, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with start(PIPED) as training:
        training.save(tmp_path)
        files, expected = sorted(tmp_path.iterdir()), losses(training, 2)
        training.pool.call("apply", [(limit_files, 5000)] * 4)
        try:
            with pytest.raises(PiperError, match=r"Cannot write .*__1_.*: File too large"):
                training.save(tmp_path)
        finally:
            training.pool.call("apply", [(limit_files, resource.RLIM_INFINITY)] * 4)
        monkeypatch.setattr(folders.os, "fsync", full)
        with pytest.raises(PiperError, match="No space left"):
            training.save(tmp_path, keep=1)
        assert sorted(tmp_path.iterdir()) == files
        training.load(tmp_path)
        assert losses(training, 2) == expected and math.isfinite(expected[-1])


def test_the_last_few_are_kept_and_nothing_else_is_deleted(start, tmp_path):
    others = [tmp_path / name for name in ("notes.txt", "step-00000001/mine", "step-0/.metadata")]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    with start(Strategy()) as training:
        for _ in range(4):
            losses(training, 1)
            training.save(tmp_path, keep=2)
        with pytest.raises(PiperError, match="not Piper's"):
            training.save(tmp_path / "step-0")
        training.steps = 0
        training.load(tmp_path)
        assert training.steps == 4
    assert [path.name[-1] for path in folders.checkpoints_in(tmp_path)] == ["4", "3"]
    assert all(path.exists() for path in others) and not (tmp_path / "step-00000002").exists()
    assert [*(tmp_path / "step-00000001").iterdir()] == others[1:2]
