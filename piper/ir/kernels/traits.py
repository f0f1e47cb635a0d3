"""The one table of what each op is: its FLOPs, its launches, how it fuses and how it is sharded.

PyTorch's tags and schemas say most of this for ATen, so an ATen op has a row only for the rest.
Each of Piper's own ops must have one.
"""

import functools
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, Literal

import torch
from torch import Tag

from piper.errors import InputError

# How `work.py` counts an op's FLOPs. A `memory_bound` op is priced by its bytes alone. `other` is
# any other ATen op, such as an FFT: it needs a formula from `torch.utils.flop_counter`.
FlopRule = Literal[
    "memory_bound", "matmul", "grouped_matmul", "grouped_matmul_weight", "convolution",
    "attention", "attention_backward", "scaled_matmul", "other",
]  # fmt: skip
# The rules of `piper/lowering/sharding/rules.py`. An op with `none` needs its operands whole.
ShardingRule = Literal[
    "none", "new", "pointwise", "rearrange", "along", "stack", "matmul", "attention", "embedding",
    "token_scores", "dispatch", "combine", "select", "arriving_gradient", "own_backward",
]  # fmt: skip
# The rules of `piper/capture/splitting/rules.py`. No batch is split across an `unknown` op.
SampleRule = Literal[
    "unknown", "each", "fill", "arange", "along", "leading", "matrices", "lookup", "distances",
    "batch_norm", "loss", "matmul", "attention", "view", "strided", "repeat", "cat", "slice",
    "sort", "pick", "put", "write_slice", "bags", "dispatch", "by_expert", "combine",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Traits:
    """What the compiler and the simulator know of an op."""

    flops: FlopRule = "memory_bound"
    sharding: ShardingRule = "none"
    # Its launches on a GPU through Triton, and through PyTorch.
    launches: tuple[int, int] = (0, 1)
    # Inductor fuses it with its neighbours, as an element-wise op or as one that works along rows.
    # It leaves an `opaque` op alone: one that picks its own kernel or has sizes that depend on
    # data. On a GPU it also leaves those that are one or two launches already.
    fusion: Literal["none", "elementwise", "row_wise", "opaque", "opaque_on_gpu"] = "none"
    # Of its first operand, it reads only the rows that it picks, a row for each row that it writes,
    # or nothing but the shape. It reads one that is `scaled` twice, if a scale spans whole rows.
    reads: Literal["all", "picked_rows", "repeated_rows", "shape", "scaled"] = "all"
    view: bool = False
    keeps_order: bool = False  # a view that changes nothing unless it changes the shape or type
    random: bool = False
    accumulates: bool = False  # adds to its first operand in place
    batched: bool = False  # a matmul of two activations, not of rows and a weight
    costly: bool = False  # selective recomputation saves its results
    dense: bool = False  # its result is contiguous and may be overwritten
    slices: bool = False  # takes ranges of one dimension
    # These two come from `_SAMPLES` and `_LINEAR` below.
    samples: SampleRule = "unknown"
    linear: bool = False
    takes_probabilities: bool = False  # on a GPU, a number outside [0, 1] ends the process

    @property
    def elementwise(self) -> bool:
        return self.fusion == "elementwise"


def _rows(namespace: str, rows: dict[str, Traits]) -> dict[str, Traits]:
    return {f"{namespace}.{name}": row for names, row in rows.items() for name in names.split()}


_TRITON = (1, 0)
# Most ATen ops that launch twice fill or copy their result before they write to it.
_TWICE = (0, 2)

_ATEN = {
    "mm addmm": Traits("matmul", "matmul", costly=True, dense=True),
    "bmm": Traits("matmul", "matmul", batched=True, dense=True),
    "baddbmm": Traits("matmul", "matmul", batched=True),
    "convolution convolution_backward": Traits("convolution", costly=True),
    "embedding": Traits(sharding="embedding", reads="picked_rows"),
    "index_select": Traits(sharding="select"),
    "view expand": Traits(sharding="rearrange", keeps_order=True),
    "t transpose permute": Traits(sharding="rearrange"),
    "alias": Traits(sharding="pointwise", keeps_order=True),
    "slice": Traits(sharding="along", slices=True, keeps_order=True),
    "split split_with_sizes": Traits(sharding="along", slices=True),
    "unsafe_split unsafe_split_with_sizes": Traits(view=True),
    "cat": Traits(sharding="along", fusion="elementwise", dense=True),
    "stack": Traits(sharding="stack"),
    "constant_pad_nd": Traits("memory_bound", "along", _TWICE, "elementwise"),
    "slice_backward": Traits(launches=_TWICE, fusion="elementwise"),
    "index_add select_backward slice_scatter": Traits(launches=_TWICE),
    "_to_copy clone gelu native_dropout": Traits(sharding="pointwise", fusion="elementwise"),
    "detach silu softplus copy fill where": Traits(sharding="pointwise"),
    "masked_fill": Traits(sharding="pointwise", launches=_TWICE),
    "zeros_like ones_like rand_like randn_like": Traits(sharding="pointwise", reads="shape"),
    "full_like": Traits(sharding="pointwise", fusion="elementwise", reads="shape"),
    "empty_like": Traits(sharding="pointwise", launches=(0, 0), reads="shape"),
    "randint_like": Traits(reads="shape"),
    "new_ones new_full new_empty_strided": Traits(sharding="new", reads="shape"),
    "new_zeros": Traits(sharding="new", fusion="elementwise", reads="shape"),
    "new_empty": Traits(sharding="new", launches=(0, 0), reads="shape"),
    "empty": Traits(launches=(0, 0)),
    "scalar_tensor": Traits(fusion="elementwise"),
    "sum mean gather native_layer_norm": Traits(sharding="along", fusion="row_wise"),
    "_softmax _log_softmax": Traits(sharding="along", fusion="row_wise"),
    "_softmax_backward_data _log_softmax_backward_data": Traits(fusion="row_wise"),
    "native_layer_norm_backward": Traits(launches=_TWICE),
    "var var_mean amax amin min linalg_vector_norm": Traits(sharding="along"),
    "_safe_softmax select unbind sort": Traits(sharding="along"),
    "max argmax": Traits(sharding="along"),
    "topk": Traits(sharding="along", launches=_TWICE),
    "scatter scatter_add": Traits(sharding="along", launches=_TWICE),
    "logsumexp": Traits(sharding="along", launches=(0, 9)),
    "cumsum roll flip": Traits(sharding="along"),
    "binary_cross_entropy binary_cross_entropy_backward": Traits(takes_probabilities=True),
    "bernoulli multinomial": Traits(takes_probabilities=True),
}
_PIPER = {
    "add_mm": Traits("matmul", dense=True),
    "onednn_mm": Traits("matmul", fusion="opaque"),
    "wide_mm": Traits("matmul", "matmul", fusion="opaque", costly=True),
    "accumulate_mm": Traits("matmul", fusion="opaque", accumulates=True),
    "grouped_mm": Traits("grouped_matmul", "matmul", (1, 2), "opaque", costly=True),
    "grouped_mm_weight": Traits("grouped_matmul_weight", "none", (2, 2), "opaque", costly=True),
    "quantize": Traits(launches=(2, 1), fusion="opaque", reads="scaled"),
    "by_columns": Traits(launches=_TRITON, fusion="opaque"),
    "scaled_mm": Traits("scaled_matmul", fusion="opaque", costly=True),
    "scaled_grouped_mm": Traits("scaled_matmul", "none", (1, 4), "opaque", costly=True),
    "scaled_grouped_mm_weight": Traits("scaled_matmul", "none", (2, 6), "opaque", costly=True),
    "attention": Traits("attention", "attention", fusion="opaque", costly=True),
    "attention_backward": Traits("attention_backward", fusion="opaque"),
    "attention_block": Traits("attention", fusion="opaque"),
    "attention_block_backward": Traits("attention_backward", fusion="opaque"),
    "merge_attention": Traits(launches=_TRITON, fusion="opaque_on_gpu"),
    "token_scores": Traits("memory_bound", "token_scores", _TRITON, "opaque", costly=True),
    "token_scores_backward": Traits(launches=_TRITON, fusion="opaque"),
    "rms_norm": Traits(sharding="along", launches=_TRITON, fusion="row_wise"),
    "rms_norm_backward": Traits(launches=_TRITON, fusion="row_wise"),
    "rms_norm_backward_weight": Traits(launches=(2, 0)),
    "rotary": Traits(sharding="along", launches=_TRITON, fusion="opaque_on_gpu"),
    "gated gated_backward gated_backward_joined": Traits(launches=_TRITON),
    "dispatch": Traits("memory_bound", "dispatch", (2, 0), "opaque_on_gpu", "repeated_rows"),
    "dispatch_backward": Traits(launches=(2, 0), fusion="opaque_on_gpu"),
    "combine": Traits(sharding="combine", launches=(2, 0), fusion="opaque_on_gpu"),
    "combine_backward": Traits(launches=_TRITON, fusion="opaque_on_gpu", reads="repeated_rows"),
    "regroup permute_rows permute_sum": Traits(launches=_TRITON, fusion="opaque_on_gpu"),
    "sort_slots": Traits(launches=(1, 1), fusion="opaque"),
    "take_tokens": Traits(launches=_TRITON, fusion="opaque", reads="picked_rows"),
    "sum_tokens": Traits(launches=(2, 0), fusion="opaque"),
    "embedding_part": Traits(launches=_TRITON, fusion="opaque_on_gpu", reads="picked_rows"),
    "embedding_part_backward": Traits(fusion="opaque_on_gpu"),
    "accumulate": Traits(accumulates=True),
    "accumulate_rows": Traits(
        launches=_TRITON, fusion="opaque", reads="picked_rows", accumulates=True
    ),
    "balance_bias": Traits(launches=(0, 6)),
    "draw_seed": Traits(launches=(0, 0)),
    "literal": Traits(fusion="opaque"),
    "arriving_gradient": Traits(sharding="arriving_gradient", launches=(0, 0)),
    "own_backward": Traits(sharding="own_backward", launches=(0, 0)),
    "take_part": Traits(),
    "put_part": Traits(launches=_TWICE),
}
TABLE = _rows("aten", _ATEN) | _rows("piper", _PIPER)

# ATen's families of memory-bound ops that PyTorch has no tag for. Their backward ops belong too.
_MEMORY_BOUND = """
    *pool?d* *_pad?d *upsample* *grid* *norm* *loss* *entropy* *softmax *index* *scatter* *copy
    embedding* *shuffle *cum* *elu* glu hard* soft* log_sigmoid* *dropout im2col col2im unfold
    repeat* rot90 tri[lu] *diag* trace take put *median mode kthvalue *sorted bucketize isin histc
    rsub floor_divide complex polar zero dot vdot mv addmv addr dist linalg_cross
"""

# How ops keep the samples of a batch apart. The first match counts. Element-wise ops and
# reductions that PyTorch tags need no entry.
_SAMPLES: dict[SampleRule, str] = {
    "view": "view",
    "strided": "as_strided",
    "repeat": "repeat",
    "cat": "cat",
    "slice": "slice split split_with_sizes unsafe_split unsafe_split_with_sizes",
    "sort": "sort",
    "pick": "embedding gather index _unsafe_index index_select",
    "put": """scatter scatter_add scatter_reduce index_put index_add index_copy index_fill
        index_reduce""",
    "write_slice": "slice_scatter select_scatter",
    "bags": "_embedding_bag*",
    "arange": "arange",
    "dispatch": "dispatch",
    "by_expert": "grouped_mm repeat_interleave",
    "combine": "combine",
    "attention": "attention",
    "batch_norm": "*batch_norm*",
    "matmul": "mm addmm bmm baddbmm mv addmv dot vdot wide_mm add_mm onednn_mm",
    "fill": "zeros ones full empty rand randn randint new_zeros new_ones new_full new_empty",
    "loss": """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy*
        nll_loss*forward multi_margin_loss multilabel_margin_loss_forward""",
    "each": """*_like expand t transpose permute stack alias detach _to_copy clone copy fill where
        masked_fill gelu silu softplus *elu* hard* mish softshrink log_sigmoid_forward threshold
        rsub floor_divide complex polar _conj native_dropout bernoulli normal uniform exponential
        poisson diag_embed view_as_complex view_as_real gated arriving_gradient""",
    "leading": """convolution native_group_norm *pool?d* *_pad?d *upsample* grid_sampler_?d im2col
        col2im pixel_*shuffle channel_shuffle _trilinear token_scores multinomial""",
    "lookup": "isin bucketize searchsorted",
    "distances": "_cdist_forward _euclidean_dist",
    "matrices": """tri[lu] linalg_solve_triangular cholesky_solve linalg_lu* linalg_inv_ex
        linalg_cholesky_ex _linalg_det _linalg_slogdet _linalg_solve_ex _linalg_eigh _linalg_svd
        linalg_qr linalg_matrix_exp""",
    "along": """select unbind unfold diagonal glu _softmax _log_softmax _safe_softmax cum* roll flip
        logcumsumexp topk kthvalue *median mode max min argmax argmin var var_mean std std_mean
        *norm logsumexp any all prod nansum count_nonzero aminmax constant_pad_nd linalg_cross
        _fft_* rotary""",
}
# These are linear in each of their tensors.
_LINEAR = """
    add sub rsub neg sum mean cumsum cat stack view expand t transpose permute alias detach clone
    _to_copy slice select unbind split* diagonal trace flip roll repeat tri[lu] constant_pad_nd
    slice_scatter select_scatter nan_to_num
"""


@functools.cache
def overload(target: str) -> Any:
    """The `torch.ops` overload that `target` names."""
    return functools.reduce(getattr, target.split("."), torch.ops)


@functools.cache
def traits_of(target: str) -> Traits:
    """The traits of an overload, such as `aten.mm.default`."""
    name, function = target.rpartition(".")[0], overload(target)
    if name not in TABLE and function.namespace not in ("aten", "prim"):
        raise InputError(f"{name} has no traits. Give it a row in piper/ir/kernels/traits.py.")
    row = TABLE.get(name) or Traits("memory_bound" if _is_memory_bound(function) else "other")
    if Tag.pointwise in function.tags:
        row = replace(row, sharding="pointwise", fusion="elementwise")
    random = Tag.nondeterministic_seeded in function.tags
    row = replace(row, view=row.view or function.is_view, random=random)
    return replace(row, samples=_sample_rule(function), linear=_is_among(function, _LINEAR))


def _is_among(function: Any, names: str) -> bool:
    return any(fnmatchcase(function.overloadpacket.__name__, name) for name in names.split())


def _sample_rule(function: Any) -> SampleRule:
    if Tag.pointwise in function.tags:
        return "each"
    if function.overloadpacket.__name__ == "renorm":  # it works along all but the one that it names
        return "unknown"
    listed = (rule for rule, names in _SAMPLES.items() if _is_among(function, names))
    return next(listed, "along" if Tag.reduction in function.tags else "unknown")


def _is_memory_bound(function: Any) -> bool:
    if function.is_view or {Tag.pointwise, Tag.reduction} & {*function.tags}:
        return True
    # An op that takes no tensor fills one, and so does a random op that takes just one.
    tensors = sum("Tensor" in str(argument.type) for argument in function._schema.arguments)
    if tensors <= (Tag.nondeterministic_seeded in function.tags):
        return True
    name = function.overloadpacket.__name__.lstrip("_").partition("_backward")[0]
    return any(fnmatchcase(name, family) for family in _MEMORY_BOUND.split())
