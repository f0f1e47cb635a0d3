"""The reference transformer: plain PyTorch that knows nothing of parallelism.

The compiler tags it by the names of its modules.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from piper.errors import InputError
from piper.models.attention import (
    Attention,
    LatentAttention,
    Rotary,
    RotaryTables,
    same_document,
    visible_keys,
)
from piper.models.config import ModelConfig
from piper.models.layers import MLP, Embedding, Linear, make_norm
from piper.models.moe import MoE
from piper.ops.registry import statistics_dtype

_IGNORED = -100


class DecoderLayer(nn.Module):
    """Attention and an MLP, each after a norm and added to its input."""

    def __init__(self, config: ModelConfig, index: int) -> None:
        super().__init__()
        self.dropout = config.dropout
        # Capture repeats layers whose attributes are alike, so all that tells them apart is one.
        self.has_window = config.has_window(index)
        self.routed = config.is_routed(index)
        self.attn_norm = make_norm(config, config.hidden)
        self.attn = LatentAttention(config) if config.kv_rank else Attention(config)
        self.mlp_norm = make_norm(config, config.hidden)
        self.mlp = MoE(config) if self.routed else MLP(config, config.ffn)

    def forward(
        self, x: Tensor, balance: Tensor | None, rotary: RotaryTables | None, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The next hidden state, and the total of the balance losses so far."""
        out = self.attn(self.attn_norm(x), rotary, mask)
        x = x + (F.dropout(out, self.dropout, self.training) if self.dropout else out)
        out = self.mlp(self.mlp_norm(x))
        if self.routed:
            out, loss = out
            balance = loss if balance is None else balance + loss
        x = x + (F.dropout(out, self.dropout, self.training) if self.dropout else out)
        return x, balance


class PredictionLayer(DecoderLayer):
    """A layer of multi-token prediction. It joins each hidden state with a later token."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, config.layers)
        self.hidden_norm = make_norm(config, config.hidden)
        self.token_norm = make_norm(config, config.hidden)
        self.join = Linear(2 * config.hidden, config.hidden, bias=False)

    def forward(  # type: ignore[override]
        self, x: Tensor, ahead: Tensor, *rest: Any
    ) -> tuple[Tensor, Tensor | None]:
        joined = torch.cat((self.hidden_norm(x), self.token_norm(ahead)), -1)
        return super().forward(self.join(joined), *rest)


class Transformer(nn.Module):
    """A causal language model of the shape `config`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        learned = config.positions == "learned"
        self.embed = Embedding(config.vocab, config.hidden)
        self.positions = Embedding(config.seq_len, config.hidden) if learned else None
        self.rotary = None if learned else Rotary(config)
        self.layers = nn.ModuleList(DecoderLayer(config, index) for index in range(config.layers))
        self.norm = make_norm(config, config.hidden)
        self.lm_head = Linear(config.hidden, config.vocab, bias=False)
        self.mtp = nn.ModuleList(PredictionLayer(config) for _ in range(config.mtp_layers))
        self._tie()

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """The mean next-token loss, plus the routers' balance losses and those of later tokens.

        All inputs are [batch, seq]. As in Hugging Face's models, `labels` are not shifted, a label
        of -100 is ignored, and `attention_mask` is 0 at padding. Where `position_ids` do not count
        up by one, a document starts that does not see the one before.
        """
        self._check(input_ids, labels, attention_mask, position_ids)
        seq, window = input_ids.shape[1], self.config.window
        x = self.embed(input_ids)
        if self.positions is not None:
            table = self.positions.weight
            x = x + (table[:seq] if position_ids is None else F.embedding(position_ids, table))
        if self.config.dropout:
            x = F.dropout(x, self.config.dropout, self.training)
        # Only the distance between two rotary positions counts, so they need not start again.
        rotary = None if self.rotary is None else self.rotary(seq, x.dtype)
        mask = balance = None
        alike = None if position_ids is None else same_document(position_ids)
        if attention_mask is not None or alike is not None or self.config.attention == "unfused":
            mask = visible_keys(input_ids, attention_mask, 0, alike)
        near = visible_keys(input_ids, attention_mask, window, alike) if window else None
        for layer in self.layers:
            x, balance = layer(x, balance, rotary, near if layer.has_window else mask)
        states = [x]
        for depth, layer in enumerate(self.mtp, 1):
            ahead = self.embed(F.pad(input_ids[:, depth:], (0, depth)))
            x, balance = layer(x, ahead, balance, rotary, mask)
            states.append(x)
        loss = self._loss(states, labels)
        return loss if balance is None else loss + balance

    def _loss(self, states: list[Tensor], labels: Tensor) -> Tensor:
        """Each target's losses at all depths are added up. So, as in DeepSeek-V3, all depths divide
        by the same number."""
        if len(states) == 1:
            return self._cross_entropy(states[0], labels, 1, "mean")
        first, *later = (
            self._cross_entropy(x, labels, ahead, "none").view(labels.shape)
            for ahead, x in enumerate(states, 1)
        )
        for depth, losses in enumerate(later, 1):
            first = first + F.pad(losses[:, :-depth], (depth, 0)) * self.config.mtp_loss / len(
                later
            )
        counted = _ahead(labels, 1) != _IGNORED
        return torch.where(counted, first, 0.0).sum() / counted.sum().clamp(min=1)

    def _cross_entropy(self, x: Tensor, labels: Tensor, ahead: int, reduction: str) -> Tensor:
        logits = self.lm_head(self.norm(x)).flatten(0, 1)
        targets = _ahead(labels, ahead).flatten()
        return F.cross_entropy(
            logits.to(statistics_dtype(logits.dtype)), targets, reduction=reduction
        )

    def _check(
        self,
        input_ids: Tensor,
        labels: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
    ) -> None:
        if position_ids is not None and self.config.mtp_layers:
            raise InputError("mtp_layers would look across packed documents. Remove either.")
        if input_ids.ndim != 2:
            raise InputError(f"input_ids has {input_ids.ndim} dimensions. Make it [batch, seq].")
        seq = input_ids.shape[1]
        if seq > self.config.seq_len:
            raise InputError(
                f"The batch has {seq} tokens a sample, but the model has seq_len = "
                f"{self.config.seq_len}. Shorten the samples or raise seq_len."
            )
        if seq <= self.config.mtp_layers:
            raise InputError(f"mtp_layers must be below the {seq} tokens of a sample. Lower it.")
        for name, other in (
            ("labels", labels),
            ("attention_mask", attention_mask),
            ("position_ids", position_ids),
        ):
            if other is not None and other.shape[1:] != (seq,):
                raise InputError(f"Give {name} the shape of input_ids, [batch, {seq}].")

    def _tie(self) -> None:
        if self.config.tied_embeddings:
            self.lm_head.weight = self.embed.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Moving to or from the meta device gives each module a parameter of its own.
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._tie()
        return self


def _ahead(labels: Tensor, steps: int) -> Tensor:
    """Shifting the labels spares the copy that slicing the logits would need."""
    return F.pad(labels[:, steps:], (0, steps), value=_IGNORED)
