"""Device-neutral ops: each stays one node of a graph and picks its best kernel when it runs."""

from piper.ops import accumulate, blocks, matmuls, narrow, own_backward, parts
from piper.ops.attention import attention, attention_backward, draw_seed
from piper.ops.experts import balance_bias, combine, deferred_bias_updates, dispatch, grouped_mm
from piper.ops.gated import gated
from piper.ops.loss import token_scores
from piper.ops.norm import rms_norm
from piper.ops.registry import IMPLEMENTATIONS
from piper.ops.rotary import rotary

__all__ = [
    "IMPLEMENTATIONS",
    "accumulate",
    "attention",
    "attention_backward",
    "balance_bias",
    "blocks",
    "combine",
    "deferred_bias_updates",
    "dispatch",
    "draw_seed",
    "gated",
    "grouped_mm",
    "matmuls",
    "narrow",
    "own_backward",
    "parts",
    "rms_norm",
    "rotary",
    "token_scores",
]
