"""transformers' mixtures of experts, routed through Piper's ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from piper import ops
from piper.capture.annotate import enter_scope, leave_scope
from piper.errors import InputError

IMPLEMENTATION = "piper"
_FEATURES = {"has_gate", "has_bias", "has_post_expert_norm"}


def register_experts(path: str, module: Any) -> None:
    """For experts that let the configuration choose their implementation, as most do."""
    from transformers.integrations.moe import ExpertsInterface

    if not hasattr(module, "down_proj"):
        raise InputError(f"{path} keeps its experts' weights in a form that Piper does not know.")
    features = {name for name, on in vars(module).items() if name.startswith("has_") and on is True}
    if unknown := sorted(features - _FEATURES):
        raise InputError(
            f"{path} has experts with {unknown[0]}, which Piper does not know and would leave "
            "out. Use a release of Piper that is newer than this transformers."
        )
    ExpertsInterface.register(IMPLEMENTATION, _experts)


def experts_forward(path: str, module: Any) -> Callable[..., Any] | None:
    """A forward pass for `module`, if it is of a family that routes in a way of its own."""
    forward = _OWN_ROUTING.get(type(module).__name__)
    return forward and functools.partial(forward, module, path)


def _routed(
    path: str, tokens: Tensor, choice: Tensor, gates: Tensor, number: int, mlp: Callable[..., Any]
) -> Tensor:
    """`mlp(rows, counts)` is the expert region."""
    rows, counts, order = ops.dispatch(tokens, choice, number)
    enter_scope("EP", path)
    enter_scope("TP", path)
    rows = mlp(rows, counts)
    leave_scope()
    leave_scope()
    result: Tensor = ops.combine(rows, order, gates)
    return result


def _by_slot(
    path: str, slots: Tensor, choice: Tensor, number: int, mlp: Callable[..., Any]
) -> Tensor:
    """Each of a token's choices is routed as a token of its own: [tokens, top_k, width] goes in and
    comes out."""
    choice = choice.reshape(-1, 1)
    ones = torch.ones_like(choice, dtype=slots.dtype)
    results = _routed(path, slots.flatten(0, 1), choice, ones, number, mlp)
    return results.unflatten(0, (-1, slots.shape[1]))


def _experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    def mlp(rows: Tensor, counts: Tensor) -> Tensor:
        if getattr(self, "has_gate", True):
            rows = self._apply_gate(_project(self, "gate_up_proj", rows, counts))
        else:
            rows = self.act_fn(_project(self, "up_proj", rows, counts))
        return _project(self, "down_proj", rows, counts)

    path, number = self.piper_path, self.num_experts
    if not getattr(self, "has_post_expert_norm", False):
        return _routed(path, hidden_states, top_k_index, top_k_weights, number, mlp)
    slots = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
    results = _by_slot(path, slots, top_k_index, number, mlp)
    normed = self._apply_post_expert_norm(results.flatten(0, 1), top_k_index.flatten())
    return (normed.view_as(results) * top_k_weights[:, :, None]).sum(1).to(hidden_states.dtype)


def _project(experts: Any, name: str, rows: Tensor, counts: Tensor) -> Tensor:
    weight = getattr(experts, name)
    result: Tensor = ops.grouped_mm(rows, weight if experts.is_transposed else weight.mT, counts)
    if experts.has_bias:
        bias = getattr(experts, f"{name}_bias")
        result = result + bias.repeat_interleave(counts, dim=0, output_size=rows.shape[0])
    return result


def _llama4(self: Any, path: str, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The library runs every expert on every token, scaled by a gate that is mostly zero. An expert
    gives zero for such a token, so only the chosen ones need to run."""
    experts, tokens = self.experts, hidden_states.reshape(-1, self.hidden_dim)

    def mlp(rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = ops.grouped_mm(rows, experts.gate_up_proj, counts).chunk(2, dim=-1)
        return ops.grouped_mm(up * experts.act_fn(gate), experts.down_proj, counts)

    scores, logits = self.router(tokens)
    choice = logits.topk(self.top_k, dim=1).indices
    scaled = tokens[:, None] * scores.gather(1, choice)[:, :, None]
    routed = _by_slot(f"{path}.experts", scaled, choice, self.num_experts, mlp)
    return routed.sum(1) + self.shared_expert(tokens), logits


def _dbrx(self: Any, path: str, hidden_states: Tensor, choice: Tensor, gates: Tensor) -> Tensor:
    def mlp(rows: Tensor, counts: Tensor) -> Tensor:
        stacked = (self.mlp.w1, self.mlp.v1, self.mlp.w2)
        gate, up, down = (weight.unflatten(0, (self.num_experts, -1)) for weight in stacked)
        gated = self.mlp.activation_fn(ops.grouped_mm(rows, gate.mT, counts))
        return ops.grouped_mm(gated * ops.grouped_mm(rows, up.mT, counts), down, counts)

    tokens = hidden_states.flatten(0, -2)
    return _routed(path, tokens, choice, gates, self.num_experts, mlp).view_as(hidden_states)


def _jetmoe(self: Any, path: str, hidden_states: Tensor) -> Tensor:
    def mlp(rows: Tensor, counts: Tensor) -> Tensor:
        gate, up = self.input_linear(rows, counts).chunk(2, dim=-1)
        return self.output_linear(self.activation(gate) * up, counts)

    tokens = hidden_states.flatten(0, -2)
    scores, choice = self.router(tokens)[-1].topk(self.router.top_k, dim=1)
    gates = scores.softmax(1).type_as(tokens)
    routed = _routed(path, tokens, choice, gates, self.router.num_experts, mlp)
    return routed.view_as(hidden_states) + self.bias


def _jetmoe_router(self: Any, path: str, tokens: Tensor) -> tuple[Tensor, ...]:
    """The counts stay a tensor, where the library reads them into a list."""
    logits = self.layer(tokens).float()
    scores, choice = logits.topk(self.top_k, dim=1)
    order = choice.flatten().argsort(stable=True)
    counts = torch.zeros_like(logits, dtype=torch.int64).scatter(1, choice, 1).sum(0)
    gates = scores.softmax(1).type_as(tokens).flatten()[order]
    return order, order // self.top_k, gates, counts, logits


def _jetmoe_linear(self: Any, path: str, rows: Tensor, counts: Tensor) -> Tensor:
    return ops.grouped_mm(rows, self.weight.mT, counts)


_OWN_ROUTING: dict[str, Callable[..., Any]] = {
    "DbrxExperts": _dbrx,
    "JetMoeMoE": _jetmoe,
    "JetMoeParallelExperts": _jetmoe_linear,
    "JetMoeTopKGating": _jetmoe_router,
    "Llama4TextMoe": _llama4,
}
