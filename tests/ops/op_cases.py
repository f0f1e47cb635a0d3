"""Piper's ops beside plain PyTorch in fp64. The Triton kernels are held to the same cases."""

import math

import torch
import torch.nn.functional as F

from piper import ops

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 6e-2, torch.float16: 1e-2}
ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}
RULES = ["window", "both ways", "padding", "itself", "documents", "scattered", "bias", "all"]
ROTATIONS = [(False, False, -1, 1), (False, False, 1, 1), (True, False, -1, 2), (True, True, -1, 1)]


def strided(*shape, dtype=torch.float64):
    """A random tensor whose dimensions lie in memory in reverse."""
    return torch.randn(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))


def assert_same(ours, plain, *inputs, slack=1):
    """Compare the result and the gradients with those of `plain` in fp64."""
    tolerance = TOLERANCES[inputs[0].dtype] * slack
    mine = [x.detach().requires_grad_() for x in inputs]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    got, want = ours(*mine), plain(*exact)
    grad = strided(*got.shape, dtype=got.dtype)
    got = [got, *torch.autograd.grad(got, mine, grad)]
    want = [want, *torch.autograd.grad(want, exact, grad.double())]
    torch.testing.assert_close([x.double() for x in got], want, rtol=tolerance, atol=tolerance)


def plain_attention(q, k, v, mask=None, dropout=0.0, causal=False, scale=None):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(
            q, k, v, mask, dropout, causal, scale=scale, enable_gqa=True
        )


def check_attention_rule(rule, dtype, seq):
    """Grouped heads and narrow values under one rule, against its dense mask."""
    q, k = torch.arange(seq)[:, None], torch.arange(seq)
    causal, seen = rule != "both ways", torch.ones(2, 1, seq, seq, dtype=torch.bool)
    mask = window = None
    ids, bias = (None, None), torch.zeros((), dtype=torch.float64)
    if rule in ("padding", "itself", "all"):
        mask = (k >= torch.tensor([[0], [seq // 2]]))[:, None, None]
        seen &= mask
    if rule in ("documents", "scattered", "all"):
        starts = torch.rand(2, seq) < 4 / seq
        documents = torch.randint(3, (2, seq)) if rule == "scattered" else starts.cumsum(1)
        ids = documents[:, None, :, None], documents[:, None, None, :]
        seen &= ids[0] == ids[1]
    if rule == "itself":
        seen |= q == k
    if rule in ("window", "both ways", "all"):
        window = seq // 4
        seen &= (q - k).abs() < window
    if rule == "bias":
        mask = strided(1, 2, seq, seq, dtype=dtype)
        bias = mask.double()
    dense = torch.where(seen & ((k <= q) | (not causal)), bias, -math.inf)
    options = (mask, None, 0.0, causal, 0.3, window, *ids, rule == "itself")
    assert_same(
        lambda *x: ops.attention(*x, *options)[0],
        lambda *x: plain_attention(*x, dense, scale=0.3),
        *(strided(2, n, seq, size, dtype=dtype) for n, size in ((2, 20), (1, 20), (1, 8))),
    )


def check_gated(activation, dtype, rows, width):
    def ours(both):
        return ops.gated(*both.chunk(2, -1), activation)

    def plain(both):
        return ACTIVATIONS[activation](both[..., :width]) * both[..., width:]

    both = torch.randn(2, rows, 2 * width, dtype=dtype)
    assert_same(ours, plain, both)
    grad = torch.randn(2, rows, width, dtype=dtype)
    given = (grad, *both.chunk(2, -1), activation)
    apart = torch.cat(torch.ops.piper.gated_backward(*given), -1)
    assert torch.equal(torch.ops.piper.gated_backward_joined(*given), apart)


def check_rotary(adjacent_in, adjacent_out, sign, shared, dtype, seq):
    """The tables are arbitrary, so that a member taken for the other shows."""
    cos, sin = (torch.randn(seq, 1, 12 // shared, dtype=dtype) for _ in range(2))

    def members(x, adjacent):
        if x.shape[-1] == 6:
            return x, x
        return x.unflatten(-1, (6, 2)).unbind(-1) if adjacent else x.chunk(2, -1)

    def plain(x):
        a, b = members(x, adjacent_in)
        (cos_a, cos_b), (sin_a, sin_b) = (members(t.double(), adjacent_out) for t in (cos, sin))
        turned = [a * cos_a + sign * b * sin_a, b * cos_b + a * sin_b]
        return torch.stack(turned, -1 if adjacent_out else -2).flatten(-2)

    def ours(x):
        return ops.rotary(x, cos, sin, adjacent_in, adjacent_out, sign)

    assert_same(ours, plain, strided(2, seq, 3, 12, dtype=dtype))


def check_rms_norm(dtype, rows, width, weighted):
    assert_same(
        lambda x, weight=None: ops.rms_norm(x[..., :width], weight, 1e-5)[0],
        lambda x, weight=None: F.rms_norm(x[..., :width], (width,), weight, 1e-5),
        torch.randn(2, rows, width + 3, dtype=dtype),
        *[strided(width, dtype=dtype)] * weighted,
    )


def check_loss(dtype, tokens, vocab, parts):
    target = torch.randint(vocab, (tokens,))
    target[::3] = -100

    def ours(logits):
        scores = [ops.token_scores(x, target, i) for i, x in enumerate(logits.chunk(parts, 1))]
        lse, picked = (torch.stack(x) for x in zip(*scores, strict=True))
        return (lse.logsumexp(0) - picked.sum(0)) * (target != -100)

    logits = strided(tokens, vocab, dtype=dtype)
    assert_same(ours, lambda x: F.cross_entropy(x, target, reduction="none"), logits)


def check_routing(dtype, tokens, width):
    choice = torch.randint(4, (2, tokens)).t()

    def ours(x, gates):
        rows, counts, order = ops.dispatch(x, choice, 4)
        expert = torch.arange(4).repeat_interleave(counts)
        return ops.combine(rows * expert[:, None], order, gates)

    def plain(x, gates):
        return x * (gates * choice).sum(1, keepdim=True)

    inputs = strided(tokens, width, dtype=dtype), strided(tokens, 2, dtype=dtype)
    assert_same(ours, plain, *inputs, slack=1 + width // 64)
