"""Causal self-attention: grouped-query and latent, with rotary positions.

Heads are [batch, seq, heads, size] until the scores are taken.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from piper.models.config import ModelConfig
from piper.models.layers import Linear, make_norm

RotaryTables = tuple[Tensor, Tensor]


class Rotary(nn.Module):
    """Cosines and sines of the rotary angles, [seq, 1, size]. The sines carry their signs."""

    cos: Tensor
    sin: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.base = config.rope_base
        for name in ("cos", "sin"):
            table = torch.empty(config.seq_len, 1, config.rotary_size)
            self.register_buffer(name, table, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.cos.is_meta:
            return
        seq, _, size = self.cos.shape
        exponents = torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size
        positions = torch.arange(seq, dtype=torch.float64, device="cpu")
        angles = positions[:, None, None] * self.base**-exponents
        # Always rounded to fp32, so that filling and `.to(dtype)` may come in either order.
        cos, sin = angles.cos().float(), angles.sin().float()
        self.cos.copy_(torch.cat((cos, cos), -1))
        self.sin.copy_(torch.cat((-sin, sin), -1))

    def forward(self, seq: int, dtype: torch.dtype) -> RotaryTables:
        return self.cos[:seq].to(dtype), self.sin[:seq].to(dtype)


class Attention(nn.Module):
    """Multi-head or grouped-query attention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.value_dim = config.head_dim, config.value_dim
        self.dropout = config.dropout
        self.attend = _fused if config.attention == "fused" else _unfused
        self.fused_qkv, self.group = config.fused_qkv, config.heads // config.kv_heads
        if config.fused_qkv:
            width = (self.group + 1) * config.head_dim + config.value_dim
            self.qkv = Linear(config.hidden, config.kv_heads * width, config.bias)
        else:
            self.q = Linear(config.hidden, config.heads * config.head_dim, config.bias)
            self.k = Linear(config.hidden, config.kv_heads * config.head_dim, config.bias)
            self.v = Linear(config.hidden, config.kv_heads * config.value_dim, config.bias)
        self.o = Linear(config.heads * config.value_dim, config.hidden, config.bias)
        self.q_norm = make_norm(config, config.head_dim) if config.qk_norm else None
        self.k_norm = make_norm(config, config.head_dim) if config.qk_norm else None

    def forward(self, x: Tensor, rotary: RotaryTables | None, mask: Tensor | None) -> Tensor:
        q, k, v = self._project(x)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotary is not None:
            q, k = _rotate(q, rotary), _rotate(k, rotary)
        out: Tensor = self.o(self.attend(q, k, v, mask, self.dropout if self.training else 0.0))
        return out

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch, seq, _ = x.shape
        if not self.fused_qkv:
            q = self.q(x).view(batch, seq, -1, self.head_dim)
            k = self.k(x).view(batch, seq, -1, self.head_dim)
            return q, k, self.v(x).view(batch, seq, -1, self.value_dim)
        # Each key lies beside its queries and its value, so that ranks can take whole groups.
        widths = (self.group * self.head_dim, self.head_dim, self.value_dim)
        q, k, v = self.qkv(x).view(batch, seq, -1, sum(widths)).split(widths, -1)
        return q.reshape(batch, seq, -1, self.head_dim), k, v


class LatentAttention(nn.Module):
    """DeepSeek's attention: heads are expanded from narrow latents, and share one rotary key."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim, self.rope_dim = config.head_dim, config.rope_dim
        self.value_dim, self.dropout = config.value_dim, config.dropout
        self.attend = _fused if config.attention == "fused" else _unfused
        hidden, heads, bias = config.hidden, config.heads, config.bias
        self.q_latent = _latent(config, config.q_rank) if config.q_rank else nn.Identity()
        self.kv_latent = _latent(config, config.kv_rank)
        self.k_rope = Linear(hidden, config.rope_dim, bias)
        self.q = Linear(config.q_rank or hidden, heads * (config.head_dim + config.rope_dim), bias)
        self.k = Linear(config.kv_rank, heads * config.head_dim, bias)
        self.v = Linear(config.kv_rank, heads * config.value_dim, bias)
        self.o = Linear(heads * config.value_dim, hidden, bias)

    def forward(self, x: Tensor, rotary: RotaryTables, mask: Tensor | None) -> Tensor:
        batch, seq, _ = x.shape
        q = self.q(self.q_latent(x)).view(batch, seq, -1, self.head_dim + self.rope_dim)
        q, q_rope = q.split((self.head_dim, self.rope_dim), -1)
        q = torch.cat((q, _rotate(q_rope, rotary)), -1)
        latent = self.kv_latent(x)
        k = self.k(latent).view(batch, seq, -1, self.head_dim)
        k_rope = _rotate(self.k_rope(x).unsqueeze(2), rotary)
        k = torch.cat((k, k_rope.expand(-1, -1, k.shape[2], -1)), -1)
        v = self.v(latent).view(batch, seq, -1, self.value_dim)
        out: Tensor = self.o(self.attend(q, k, v, mask, self.dropout if self.training else 0.0))
        return out


def same_document(position_ids: Tensor) -> Tensor:
    """Whether a query and a key are of one document, [batch, 1, seq, seq]."""
    documents = (position_ids.diff(prepend=position_ids[:, :1] - 1) != 1).cumsum(-1)
    return documents[:, None, :, None] == documents[:, None, None, :]


def visible_keys(
    input_ids: Tensor, attention_mask: Tensor | None, window: int = 0, alike: Tensor | None = None
) -> Tensor:
    """Which keys each query may see, [batch or 1, 1, seq, seq]. They must be `alike`."""
    keys = torch.arange(input_ids.shape[1], device=input_ids.device)
    queries = keys[None, None, :, None]
    seen = keys <= queries if attention_mask is None else keys < queries
    if window:
        seen = seen & (keys > queries - window)
    if alike is not None:
        seen = seen & alike
    if attention_mask is None:
        return seen
    # Padding sees itself, so that no row of scores is empty.
    return (seen & (attention_mask != 0)[:, None, None, :]) | (keys == queries)


def _latent(config: ModelConfig, rank: int) -> nn.Module:
    return nn.Sequential(Linear(config.hidden, rank, config.bias), make_norm(config, rank))


def _rotate(x: Tensor, rotary: RotaryTables) -> Tensor:
    cos, sin = rotary
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((second, first), -1) * sin


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, enable_gqa=True
    )
    return out.transpose(1, 2).flatten(2)


def _unfused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf)
    weights = scores.softmax(-1)
    if dropout:
        weights = F.dropout(weights, dropout)
    out: Tensor = weights @ v
    return out.transpose(1, 2).flatten(2)
