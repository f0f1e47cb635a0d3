"""Device-neutral ops: each stays one node of a graph and picks its best kernel when it runs."""

from piper.ops import accumulate, parts, products
from piper.ops.attention import attention, attention_backward, draw_seed
from piper.ops.experts import (
    balance_bias,
    combine,
    combine_backward,
    deferred_bias_updates,
    dispatch,
    dispatch_backward,
    grouped_mm,
    grouped_mm_weight,
)
from piper.ops.gated import gated
from piper.ops.loss import token_scores, token_scores_backward
from piper.ops.norm import rms_norm, rms_norm_backward, rms_norm_backward_weight
from piper.ops.registry import IMPLEMENTATIONS
from piper.ops.rotary import rotary

__all__ = [
    "IMPLEMENTATIONS",
    "accumulate",
    "attention",
    "attention_backward",
    "balance_bias",
    "combine",
    "combine_backward",
    "deferred_bias_updates",
    "dispatch",
    "dispatch_backward",
    "draw_seed",
    "gated",
    "grouped_mm",
    "grouped_mm_weight",
    "parts",
    "products",
    "rms_norm",
    "rms_norm_backward",
    "rms_norm_backward_weight",
    "rotary",
    "token_scores",
    "token_scores_backward",
]
