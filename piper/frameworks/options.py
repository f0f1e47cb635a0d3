"""The switches of other frameworks that are no fields of a strategy."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field


class Options(BaseModel):
    """See docs/reference/frameworks.md. Field names are keys of a job file, so none may change."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    overlap_reduce: bool = True
    overlap_gather: bool = False
    overlap_tp: bool = False
    overlap_dispatch: bool = False
    cuda_graphs: Literal["none", "router", "attention", "step"] = "none"
    dispatcher: Literal["all_to_all", "deepep", "hybridep"] = "all_to_all"
    nodes_per_token: Annotated[int, Field(ge=1, le=2**20)] | None = None
    expert_capacity: bool = False
    fused_experts: bool = False
    delayed_scaling: bool = False
    fp8_attention: bool = False
    bf16_last_layers: Annotated[int, Field(ge=0, le=2**20)] = 0
    bf16_moments: bool = False
