"""Random losses, as Python source. `z` [b, 5, 4] is learnt, and `y` [b, 5] and `t` are targets.

In a template, X is the tensor so far, and D one of its dimensions, which may be the batch's.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

PRELUDE = """
    b, m, k = z.shape[0], y != -100, y.clamp(min=0)
    zf, yf, kf = z.flatten(0, 1), y.flatten(), k.flatten()
"""
PER_SAMPLE = """
torch.cdist(zf, w[None]) | z[..., 0] * torch.isin(k, w.long())
z * torch.bucketize(t, w.sort().values) | torch.diag_embed(z)
z | z * t | z * m[..., None] | z.square().sum(-1) * m | torch.where(m, z.logsumexp(-1), 0.0)
F.cross_entropy(z.transpose(1, 2), y, reduction="none") | F.cross_entropy(zf, yf, reduction="none")
F.nll_loss(zf.log_softmax(1), yf, w, reduction="none") | F.mse_loss(z, t, reduction="none")
F.cross_entropy(zf, yf, w, label_smoothing=0.2, reduction="none")
F.l1_loss(z, t, reduction="none") | F.binary_cross_entropy_with_logits(z, t, reduction="none")
F.huber_loss(z, t, reduction="none") | z.gather(2, k[..., None]) | zf[torch.arange(b * 5), kf]
z[torch.arange(b), k[:, 0]] | z.reshape(-1)[torch.arange(b * 5) * 4 + kf]
(z * F.one_hot(k, 4)).sum(-1) | w[k] * z[..., 0] | F.cosine_similarity(z, t, dim=-1)
torch.cdist(z, t) | z @ t.mT | torch.einsum("btc,btc->bt", z, t) | z.take_along_dim(k[..., None], 2)
z.scatter(2, k[..., None], 0.0) | z.masked_fill(~m[..., None], 0) | torch.cat([z, t * z])
torch.stack([z, t]) | z.transpose(0, 1).flatten(0, 1) | z * (m.sum() / b)
z / m.sum(1).clamp(min=1)[:, None, None] | z * (t - t.mean(0)) | z / m.sum(0).clamp(min=1)[:, None]
"""
# Each of these keeps samples apart along some dimensions, or always, or never.
CHANGES = """
torch.cdist(X.reshape(b, -1), X.reshape(b, -1).tanh()) | X * torch.isin(k[0, 0], k[1])
X.tanh() | X.abs() | X.square() | X.clamp(min=-0.2) | F.logsigmoid(X) | X * X.detach() | X * (X > 0)
X.sum(D) | X.mean(D) | X.amax(D) | X.amin(D) | X.max(D).values | X.min(D).values
X.median(D).values | X.var(D) | X.std(D) | X.norm(dim=D) | X.logsumexp(D) | X.tanh().prod(D)
X.nansum(D) | X.softmax(D) | X.log_softmax(D) | X.cumsum(D) | X.tanh().cumprod(D)
X.cummax(D).values | X.logcumsumexp(D) | X.flip(D) | X.roll(1, D) | X.roll(1) | X.diff(dim=D)
F.normalize(X, dim=D) | X.sort(D).values | X.topk(1, D).values | X.kthvalue(1, D).values
X.gather(D, X.argsort(D)) | X.gather(D, X.argmax(D, keepdim=True)) | X * X.argsort(D)
X * X.flip(D) | X * X.roll(1, D) | X - X.mean(D, keepdim=True)
X / X.abs().sum(D, keepdim=True).add(1).detach() | X * X.sum(D, True)
X - X.amax(D, keepdim=True).detach() | X * (X > X.mean()) | X * X.sort(D).values | X.select(D, 0)
X.select(D, -1) | X.narrow(D, 0, 1) | X[1:] | X[:-1] | X[::2] | X[1::2] | X[:2] | X[::2] * X[1::2]
X.chunk(2, D)[0] | X.chunk(2, D)[0] * X.chunk(2, D)[-1] | X.unbind(-1)[0] | X.flatten()
X.transpose(0, D) | X.unsqueeze(D) | X.reshape(-1, 2) | X.reshape(2, -1) | X.reshape(b, -1)
X.reshape(-1, b) | X.movedim(0, -1).reshape(X.shape) | torch.cat([X, X.tanh()], D) | X.tril()
X.repeat_interleave(2, D) | X.tile(2) | X.repeat(2, *[1] * (X.dim() - 1)) | X.diagonal()
X.unfold(D, 2, 1) | X.index_select(D, torch.tensor([0, 1])) | X[torch.arange(X.shape[0])]
X[torch.arange(X.shape[0]).flip(0)] | X[(torch.arange(X.shape[0]) + 1) % X.shape[0]]
X[k[:, 0] % 2] | X.index_fill(D, torch.tensor([0]), 0.5) | X.flatten() * torch.arange(X.numel())
X.flatten() * torch.linspace(0, 1, X.numel()).double() | X.flatten()[X.flatten().argsort()]
X.flatten().sort().values * X.flatten().tanh().neg().sort().values
X.flatten()[None] * X.flatten()[:, None] | X.reshape(b, -1) @ X.reshape(b, -1).T | X / b | X * b
X.reshape(b, -1).T @ X.reshape(b, -1) | F.layer_norm(X, X.shape[-1:]) | F.layer_norm(X, X.shape)
F.pad(X, (1, 0)) | F.avg_pool1d(X.reshape(b, 1, -1), 2, 1) | F.max_pool1d(X.reshape(1, 1, -1), 2, 1)
X.new_zeros(4).index_add(0, k[:, 0], X.reshape(b, -1)[:, 0]) | X.renorm(2, D, 0.5)
X.new_ones(4).scatter_add(0, k[:, 0], X.reshape(b, -1)[:, 0]) | X / m.sum() | X * y.max()
"""
LINEAR_POOLS = (
    "X.sum() | X.mean() | X.nansum() | X.flatten() @ torch.ones_like(X).flatten() | X.mean(0).sum()"
)
OTHER_POOLS = """
X.max() | X.amin() | X.median() | X.var() | X.std() | X.norm() | X.flatten().logsumexp(0)
X.nanmean() | X.flatten()[0] | X.flatten().topk(2).values.sum()
X.sum() / (X > 0).sum().clamp(min=1) | X.sum() / X.numel() | X.sum(0).square().sum()
X.amax(0).mean() | X.flatten().quantile(0.3)
"""
WHOLE = """
F.cross_entropy(zf, yf) | F.cross_entropy(zf, yf, w) | F.cross_entropy(zf, yf, label_smoothing=0.1)
F.cross_entropy(zf, yf, w, label_smoothing=0.3)
F.cross_entropy(z.transpose(1, 2), y, reduction="sum")
F.cross_entropy(z[:, :-1].flatten(0, 1), y[:, 1:].flatten()) | F.cross_entropy(zf, t.flatten(0, 1))
F.nll_loss(zf.log_softmax(1), yf) | F.nll_loss(z.log_softmax(2).mT, y, w) | F.mse_loss(z, t)
F.mse_loss(z, t, reduction="sum") | F.l1_loss(z, t) | F.smooth_l1_loss(z, t) | F.huber_loss(z, t)
F.binary_cross_entropy(z.sigmoid(), t) | F.binary_cross_entropy_with_logits(z, t, pos_weight=w)
F.kl_div(z.log_softmax(2), t, reduction="batchmean") | F.poisson_nll_loss(z, t)
F.soft_margin_loss(z, t) | F.multi_margin_loss(zf, kf)
F.multilabel_soft_margin_loss(zf, t.flatten(0, 1))
F.margin_ranking_loss(z[:, 0, 0], z[:, 1, 0], t[:, 0, 0])
F.hinge_embedding_loss(z, t.round() * 2 - 1)
F.cosine_embedding_loss(z[:, 0], z[:, 1], t[:, 0, 0].round() * 2 - 1) | s.square()
F.triplet_margin_loss(z[:, 0], z[:, 1], z[:, 2])
F.cross_entropy(zf, kf, 1 / F.one_hot(kf, 4).sum(0).add(1.0).double())
"""
# Known from the inputs, or a weight's own.
SCALINGS = """
X | X | X | 0.3 * X | 1 - X | X / b | X / m.sum() | X / (m.sum() + 1)
X / m[:, 2:].sum().clamp(min=3) | X / m.double().mean() | X / m.any(1).sum() | X / m.sum(1).max()
X / t.std() | X / m.sum().sqrt() | X * (-s).exp() + s | X + m.sum() | X / w[k].sum() | X / n
torch.where(m.all(), 0.0, X)
"""
CURVES = """
X.square() | X.abs() | X.exp() | X.clamp(min=0.1) | X * X.detach() | 1 / (2 + X * X) | X.relu()
"""
JOINS = "X + Y | X - Y | torch.stack([X, Y]).mean()"
OTHER_JOINS = "X * Y | X / Y | torch.maximum(X, Y)"


class RandomLoss(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 6), nn.Linear(6, 4)])
        self.scale = nn.Parameter(torch.tensor(0.3))
        self.register_buffer("weights", torch.tensor([0.5, 1.0, 2.0, 0.25]))
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(source, scope)
        self.loss = scope["loss"]
        self.double()

    def forward(self, x, y, t, n):
        z = self.layers[1](self.layers[0](x).tanh())
        return self.loss(z, y, t, self.weights, self.scale, n)


def padded_batch(seed):
    """The first two rows have no target, and the last has all."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(4, (8, 5), generator=generator)
    kept = torch.randint(6, (8, 1), generator=generator)
    kept[:2], kept[-1] = 0, 5
    x, t = (torch.rand(8, 5, n, generator=generator, dtype=torch.float64) for n in (3, 4))
    return 4 * x - 2, y.masked_fill(torch.arange(5) >= kept, -100), t, kept.sum()


def drawn(seed):
    """A model whose loss and gradients are finite, its source, and whether it must be accepted."""
    draws = random.Random(seed)
    while True:
        source, plain = _source(draws)
        torch.manual_seed(seed)
        model = RandomLoss(source)
        try:
            loss = model(*padded_batch(seed))
            gradient = torch.autograd.grad(loss, model.layers[0].weight)[0]
        except (RuntimeError, IndexError, ValueError):
            continue
        if loss.dim() == 0 and abs(loss) < 1e6 and 1e-6 < gradient.norm() < 1e6:
            return model, source, plain


def _source(draws):
    lines, plain = [], True

    def apply(name, templates, safe=True):
        nonlocal plain
        plain &= safe
        template = draws.choice(templates.strip().replace("\n", " | ").split(" | "))
        template = template.replace("X", name).replace("Y", "second")
        lines.append(f"{name} = {template.replace('D', str(draws.choice([0, 0, 1, -1, -1])))}")

    for name in ("first", "second")[: draws.choice([1, 1, 2])]:
        if draws.random() < 0.25:
            apply(name, WHOLE)
        else:
            apply(name, PER_SAMPLE)
            for _ in range(draws.choice([0, 1, 1, 1, 2])):
                apply(name, CHANGES, safe=False)
            is_linear = draws.random() < 0.9
            apply(name, LINEAR_POOLS if is_linear else OTHER_POOLS, is_linear)
        apply(name, SCALINGS)
    if name == "second":
        is_linear = draws.random() < 0.9
        apply("first", JOINS if is_linear else OTHER_JOINS, is_linear)
    if draws.random() < 0.05:
        apply("first", CURVES, safe=False)
    body = "".join(f"    {line}\n" for line in [*lines, "return first"])
    return f"def loss(z, y, t, w, s, n):{PRELUDE}{body}", plain
