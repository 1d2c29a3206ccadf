"""How a block runs in training: compiled and recomputed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from llm.model.transformer import Block
from llm.parallel.tensor import with_local_parameters

Forward = Callable[..., Any]
_DEAR = ("scaled_dot_product", "flex_attention", "varlen_attn", "dalsegno.convolve", "reduce_scatter")
# Routing is kept too. Recomputed scores can round differently, and a near tie would then go to another expert.
_ROUTING = ("aten.topk.", "aten.sort.")


def compile_and_checkpoint(block: Any, recompute: str, compile: bool, tensor_parallel: bool) -> None:
    """Replace the block's `forward`, so that parameter names stay and FSDP's hooks stay out of the compiled graph."""
    if recompute == "none" and not (compile or tensor_parallel):
        return
    plain: Forward = block.forward
    training, width = plain, len(block.mixer_norm.weight)
    if compile:
        # All blocks share one function, so each kind of block and of microbatch counts against this limit.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        if recompute == "selective":  # a break here would leave the whole block uncompiled, in silence
            training = functools.partial(
                torch.compile(_keeping, dynamic=False, fullgraph=True), block, _contexts(width)
            )
        else:
            training = torch.compile(plain, dynamic=False)
    if tensor_parallel:
        training, plain = with_local_parameters(training, [block]), with_local_parameters(plain, [block])
    if recompute == "full":
        # Outside the compiled graph: inside, one break, as at an exchange of tokens, would undo the compilation.
        training = functools.partial(checkpoint, training, use_reentrant=False)
    elif recompute == "selective" and not compile:
        training = functools.partial(checkpoint, training, use_reentrant=False, context_fn=_contexts(width))

    def forward(*inputs: Any) -> Any:
        # Validation and sampling change shapes and modes, and would each pay for a compilation.
        return training(*inputs) if torch.is_grad_enabled() else plain(*inputs)

    block.forward = forward


def _keeping(block: Block, contexts: Forward, *inputs: Any) -> Any:
    """The block is an argument, so that all blocks of a kind share one graph."""
    return checkpoint(lambda *given: Block.forward(block, *given), *inputs, use_reentrant=False, context_fn=contexts)


@functools.cache  # the same object for every block, or each would be compiled anew
def _contexts(width: int) -> Forward:
    def policy(context: Any, operation: Any, *arguments: Any, **_: Any) -> CheckpointPolicy:
        """Keep what is dear for its size: attention, convolutions, and products no wider than the residual stream."""
        name = str(operation)
        narrow = name.startswith(("aten.mm.", "aten.addmm.")) and arguments[-1].shape[1] <= width
        if name.startswith("dalsegno.fused_linear."):
            narrow = all(weight.shape[0] <= width for weight in arguments[1])
        keep = narrow or name.startswith(_ROUTING) or any(part in name for part in _DEAR)
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return functools.partial(create_selective_checkpoint_contexts, policy)
