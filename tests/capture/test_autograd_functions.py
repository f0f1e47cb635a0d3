"""A model's own `torch.autograd.Function` trains with its own backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import piper
from piper import PiperError, Strategy
from piper.capture.subject import capture_subject
from piper.compiler.compile import compile_subject
from tests.odd_models import DATA, PIPED, Stack
from tests.oracle import assert_trains_like_one_process, shaken, tokens


def function(forward, backward):
    """`backward` takes the gradient, and then the inputs."""

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward(grad, *ctx.saved_tensors)

    return Own


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad, None


class Several(torch.autograd.Function):
    """Two results with a gradient, of which the model uses one, and one without."""

    @staticmethod
    def forward(x):
        return x.sin(), x.cos(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[2])
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, first, second, _):
        return 3 * first * ctx.saved_tensors[0] + second


def several(self, layer, x, first):
    sine, _, positive = Several.apply(layer(x))
    return sine + positive


Rounded = function(lambda x: (8 * x).round() / 8, lambda g, x: torch.where(x.abs() < 1, g, 0))
Clipped = function(torch.clone, lambda g, x: g.clamp(-0.002, 0.002))
Normalised = function(torch.clone, lambda g, x: g / g.norm())
# Neither gradient is the true one.
Product = function(
    lambda x, w: x @ w.T,
    lambda g, x, w: (g @ w.sign(), g.flatten(0, -2).T @ x.flatten(0, -2).tanh()),
)
Averaged = function(torch.add, lambda g, x, bias: (g, g.mean(0)))

TRAINABLE = {
    "straight through": lambda self, layer, x, first: Rounded.apply(layer(x)),
    "reversal": lambda self, layer, x, first: Reversed.apply(layer(x), 0.5).tanh(),
    "clipping": lambda self, layer, x, first: Clipped.apply(layer(x)),
    "on a weight": lambda self, layer, x, first: F.linear(layer(x), Rounded.apply(layer.weight)),
    "with a weight": lambda self, layer, x, first: Product.apply(layer(x), layer.weight),
    "several results": several,
}
WHOLE_BATCH = {
    "the gradient's norm": lambda self, layer, x, first: Normalised.apply(layer(x)),
    "a weight's, clipped": lambda self, layer, x, first: layer(x) @ Clipped.apply(layer.weight),
    "a mean over samples": lambda self, layer, x, first: Averaged.apply(layer(x), layer.bias),
}


@pytest.mark.parametrize("name", TRAINABLE)
def test_the_functions_own_backward_runs(workers, name):
    subject = capture_subject(Stack(TRAINABLE[name]), DATA[0])
    assert_trains_like_one_process(workers, subject, PIPED, DATA)


@pytest.mark.parametrize("name", WHOLE_BATCH)
def test_a_backward_that_needs_the_whole_batch_is_not_split(workers, name):
    subject = capture_subject(Stack(WHOLE_BATCH[name]), DATA[0])
    assert_trains_like_one_process(workers, subject, Strategy(pp=2, recompute="full"), DATA)
    with pytest.raises(PiperError, match=r"autograd\.Function in .* needs the whole batch"):
        compile_subject(subject, Strategy(microbatches=2))


class Mlp(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.up, self.down, self.body = nn.Linear(4, 8), nn.Linear(8, 4), body

    def forward(self, x):
        return self.body(self, x)


class Language(nn.Module):
    def __init__(self, body, outside=torch.tanh):
        super().__init__()
        self.embed, self.mlp, self.lm_head = nn.Embedding(32, 4), Mlp(body), nn.Linear(4, 32)
        self.outside = outside
        shaken(self).double()

    def forward(self, ids, labels):
        x = self.embed(ids)
        logits = self.lm_head(self.outside(x + self.mlp(x)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


DIVIDED = {
    "on parts": lambda self, x: self.down(Clipped.apply(self.up(x))),
    "on a sum": lambda self, x: Reversed.apply(self.down(self.up(x).tanh()), 0.5),
    "on a weight": lambda self, x: self.down(F.linear(x, Rounded.apply(self.up.weight)).tanh()),
    "both matmuls": lambda self, x: Product.apply(
        Product.apply(x, self.up.weight).tanh(), self.down.weight
    ),
}


@pytest.mark.parametrize("name", DIVIDED)
def test_under_tensor_and_context_parallelism(workers, name):
    subject = capture_subject(Language(DIVIDED[name], Rounded.apply), tokens(0))
    for strategy in (Strategy(tp=2, microbatches=2), Strategy(tp=2, cp=2, sequence_parallel=True)):
        program = assert_trains_like_one_process(workers, subject, strategy, [tokens(0)])
        shapes = {m.name: m.shape for b in program.plans[0].buckets for m in b.members}
        assert (shapes["mlp.up.weight"], shapes["mlp.down.weight"]) == ((4, 4), (4, 4))


Delayed = function(torch.clone, lambda g, x: g.roll(1, 1))


@pytest.mark.parametrize(
    ("outside", "strategy", "message"),
    [
        (Clipped.apply, Strategy(tp=2), "not linear in its gradient"),
        (Delayed.apply, Strategy(cp=2), "the tokens of other devices"),
    ],
)
def test_a_backward_that_needs_what_other_ranks_have_is_refused(outside, strategy, message):
    with pytest.raises(PiperError, match=message):
        piper.compile(Language(DIVIDED["on a sum"], outside), tokens(0), strategy)
