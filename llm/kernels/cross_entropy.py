"""A Triton kernel that scores a chunk of logits and overwrites them with their gradient.

It computes what `llm.objectives.chunk_loss` does in torch. Liger's fused loss would serve, but it reads the number of
scored tokens on the host in every call, and has no generalized KL.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_MAX_BLOCK = 16_384  # logits that a program holds at once


@triton.jit
def _load_capped(pointers: tl.tensor, mask: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    logits = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if SOFT_CAP > 0:
        logits = SOFT_CAP * (2 * tl.sigmoid(2 * logits / SOFT_CAP) - 1)  # tanh
    return logits


@triton.jit
def cross_entropy_kernel(  # type: ignore[no-untyped-def]  # Triton reads annotations as the arguments' types
    logits_pointer,
    ids_pointer,
    loss_pointer,
    z_pointer,
    VOCAB_SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    Z_LOSS: tl.constexpr,
    IDS_PER_TOKEN: tl.constexpr,
    GRADIENTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program for each token: a pass over its logits for the log-sum-exp, and one for the gradient."""
    token = tl.program_id(0).to(tl.int64)
    row = logits_pointer + token * PADDED_SIZE
    target = tl.load(ids_pointer + token * IDS_PER_TOKEN)
    current = tl.load(ids_pointer + token * IDS_PER_TOKEN + IDS_PER_TOKEN - 1)
    target_logit = _load_capped(row + target, target < VOCAB_SIZE, SOFT_CAP)
    current_logit = _load_capped(row + current, current < VOCAB_SIZE, SOFT_CAP)

    largest = float("-inf")
    total = 0.0
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        # Loads are masked by the padded size, whose alignment lets them be vectorised.
        logits = _load_capped(row + columns, columns < PADDED_SIZE, SOFT_CAP)
        logits = tl.where(columns < VOCAB_SIZE, logits, float("-inf"))
        new_largest = tl.maximum(largest, tl.max(logits, axis=0))
        total = total * tl.exp(largest - new_largest) + tl.sum(tl.exp(logits - new_largest), axis=0)
        largest = new_largest
    lse = largest + tl.log(total)

    # The gradient is the softmax times the sum of these weights, less each weight at its id.
    loss = lse - target_logit
    target_weight = 1.0
    current_weight = 0.0
    if IDS_PER_TOKEN == 2:  # the generalized KL
        target_weight = (target != current).to(tl.float32)
        current_weight = tl.exp(current_logit - lse)
        loss = target_weight * loss + (1 - target_weight) - current_weight
    tl.store(loss_pointer + token, loss)
    tl.store(z_pointer + token, Z_LOSS * lse * lse)

    if GRADIENTS:
        tl.debug_barrier()  # every thread has read the row before any overwrites it
        softmax_weight = target_weight + current_weight + 2 * Z_LOSS * lse
        for start in range(0, PADDED_SIZE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            logits = _load_capped(row + columns, columns < PADDED_SIZE, SOFT_CAP)
            gradient = tl.where(columns < VOCAB_SIZE, tl.exp(logits - lse) * softmax_weight, 0.0)
            gradient -= tl.where(columns == target, target_weight, 0.0)
            gradient -= tl.where(columns == current, current_weight, 0.0)
            if SOFT_CAP > 0:
                gradient *= 1 - (logits / SOFT_CAP) * (logits / SOFT_CAP)
            tl.store(row + columns, gradient, mask=columns < PADDED_SIZE)


def cross_entropy_in_place(
    logits: Tensor, ids: Tensor, *, vocab_size: int, soft_cap: float | None, z_loss: float, gradients: bool
) -> tuple[Tensor, Tensor]:
    """Each token's loss and z-loss. With `gradients`, the contiguous `logits` [tokens, padded ids] become theirs.

    `ids` [tokens, 1] holds the targets. A second column, of current ids, makes the loss the generalized KL.
    """
    tokens, padded_size = logits.shape
    loss = logits.new_empty(tokens, dtype=torch.float32)
    z = torch.empty_like(loss)
    block = min(triton.next_power_of_2(padded_size), _MAX_BLOCK)
    cross_entropy_kernel[(tokens,)](
        logits,
        ids.contiguous(),
        loss,
        z,
        VOCAB_SIZE=vocab_size,
        PADDED_SIZE=padded_size,
        SOFT_CAP=float(soft_cap or 0),
        Z_LOSS=float(z_loss),
        IDS_PER_TOKEN=ids.shape[1],
        GRADIENTS=gradients,
        BLOCK=block,
        num_warps=max(block // 1024, 1),
    )
    return loss, z
