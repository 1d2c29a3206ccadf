"""Three ways to run the same experts. T tokens, k choices each, E experts of width F on d channels.

Each takes x [T, d], weights and choices [T, k] and the matrices, and returns [T, d]. The choice E is no expert.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from llm.errors import UserError
from llm.model.feed_forward import activate
from llm.model.products import looped_mm

if TYPE_CHECKING:
    from llm.config.model import Activation, ModelConfig


@dataclass
class Matrices:
    gate: Tensor | None  # each [E·F, d]
    up: Tensor
    down: Tensor
    size: int
    activation: Activation

    @property
    def experts(self) -> int:
        return len(self.up) // self.size

    def changed(self, change: Callable[[Tensor], Any]) -> tuple[Any, Any, Any]:
        return None if self.gate is None else change(self.gate), change(self.up), change(self.down)

    def map(self, change: Callable[[Tensor], Tensor]) -> Matrices:
        return Matrices(*self.changed(change), self.size, self.activation)


Backend = Callable[[Tensor, Tensor, Tensor, Matrices], Tensor]


def sort_by_expert(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The flattened assignments in order of their experts, and where each expert's end. Needs no word from the host."""
    ranked, order = choices.flatten().sort(stable=True)
    return order, torch.searchsorted(ranked, torch.arange(1, experts + 1, device=choices.device))


def combine(x: Tensor, outputs: Tensor, weights: Tensor, order: Tensor) -> Tensor:
    """Add each output, weighted, to the token that it came from."""
    weighted = outputs * weights.flatten().index_select(0, order)[:, None]
    return torch.zeros_like(x, dtype=weighted.dtype).index_add_(0, order // weights.shape[1], weighted).type_as(x)


def sorted_experts(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices) -> Tensor:
    if torch.compiler.is_compiling():  # the shapes below depend on the data
        return looped_experts(x, weights, choices, matrices)
    order, ends = sort_by_expert(choices, matrices.experts)
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    order = order[: sum(sizes)]
    gates, ups, downs = matrices.changed(lambda matrix: matrix.type_as(x).split(matrices.size))
    # An expert with no token still multiplies, so that every rank has the same graph and every matrix a gradient.
    outputs = [
        activate(matrices.activation, F.linear(rows, ups[e]), None if gates is None else F.linear(rows, gates[e]))
        @ downs[e]
        for e, rows in enumerate(x.index_select(0, order // choices.shape[1]).split(sizes))
    ]
    return combine(x, torch.cat(outputs), weights, order)


def grouped_experts(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices) -> Tensor:
    return _in_groups(x, weights, choices, matrices, native=True)


def looped_experts(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices) -> Tensor:
    """The sorted back end's products, in a form whose shapes are fixed."""
    return _in_groups(x, weights, choices, matrices, native=False)


def _in_groups(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices, native: bool) -> Tensor:
    # Rows past the last group would be left uninitialised, so the last expert takes them, at their weight of 0.
    order, ends = sort_by_expert(choices.clamp(max=matrices.experts - 1), matrices.experts)
    gate, up, down = matrices.changed(lambda matrix: matrix.type_as(x).unflatten(0, (-1, matrices.size)))
    ends = ends.int() if native else ends.cpu()

    def product(rows: Tensor, stack: Tensor) -> Tensor:
        if native:
            return F.grouped_mm(rows, stack, offs=ends)  # type: ignore[attr-defined, unused-ignore]
        return looped_mm(rows, stack, ends)

    rows = x.index_select(0, order // choices.shape[1])
    hidden = activate(matrices.activation, product(rows, up.mT), None if gate is None else product(rows, gate.mT))
    return combine(x, product(hidden, down), weights, order)


@torch.compiler.disable
def megablocks_experts(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices) -> Tensor:
    """dMoE's sorting and products under our own router, so that every routing option and statistic holds for it."""
    if not len(x):  # its kernels cannot launch on nothing, which a rank may be sent
        return sorted_experts(x, weights, choices, matrices)
    layer = _dmoe_experts(matrices.experts, matrices.size, x.shape[1], choices.shape[1], matrices.activation)
    gate, up, down = matrices.changed(lambda matrix: matrix.type_as(x))
    own = {"mlp.w1": up, "mlp.w2": down} if gate is None else {"mlp.w1": gate, "mlp.v1": up, "mlp.w2": down}
    inputs = x.contiguous(), None, weights.type_as(x), choices.clamp(max=matrices.experts - 1)
    return torch.func.functional_call(layer, own, inputs)


@functools.cache
def _dmoe_experts(count: int, size: int, width: int, top_k: int, activation: Activation) -> Any:
    from megablocks.layers.arguments import Arguments
    from megablocks.layers.dmoe import dMoE

    gated = activation == "swiglu"
    arguments = Arguments(
        hidden_size=width,
        ffn_hidden_size=size,
        moe_num_experts=count,
        moe_top_k=top_k,
        mlp_type="glu" if gated else "mlp",
        activation_fn=F.silu if gated else functools.partial(activate, activation, gate=None),
        mlp_impl="grouped",
        moe_loss_weight=0,  # or it would fill a process-wide list
        bias=False,
        fp16=False,
        device=torch.device("meta"),
    )
    return dMoE(arguments).experts


def choose_backend(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> tuple[str, Backend]:
    """`auto` never takes MegaBlocks, which has not yet been checked on a GPU."""
    wanted = config.moe.backend if config.moe else "sorted"
    if wanted == "megablocks":
        _check_megablocks(config, device, dtype)
        return wanted, megablocks_experts
    gpu, obstacle = device.type == "cuda", None
    if not hasattr(F, "grouped_mm"):
        obstacle = f"torch {torch.__version__} has no grouped matrix product"
    elif config.d_model % 8 or config.expert_size % 8:
        obstacle = "it needs d_model and the experts' width to be multiples of 8"
    elif gpu and (dtype != torch.bfloat16 or torch.cuda.get_device_capability(device) < (8, 0)):
        obstacle = "on a GPU it needs bfloat16"
    if wanted == "grouped" and obstacle:
        raise UserError(f"model.moe.backend is grouped, but {obstacle}. Set it to auto.")
    # On a CPU the grouped product is itself a loop over experts, and ours keeps each one's rows in cache.
    if wanted == "grouped" or (wanted == "auto" and gpu and not obstacle):
        return "grouped", grouped_experts
    return "sorted", sorted_experts


def _check_megablocks(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
    try:
        from megablocks.grouped_gemm_util import grouped_gemm_is_available
    except ImportError:
        grouped_gemm_is_available = bool
    if not grouped_gemm_is_available():
        raise UserError(
            "model.moe.backend is megablocks, which is not installed with its CUDA kernels. On a machine with nvcc: "
            'pip install --no-build-isolation ".[megablocks]". Or set the back end to auto.'
        )
    if device.type != "cuda" or dtype != torch.bfloat16:
        raise UserError("model.moe.backend is megablocks, which needs a GPU and bfloat16. Set it to auto.")
