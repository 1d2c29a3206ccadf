"""The log-likelihood of a continuation given its context, under a causal model."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llm.errors import UserError
from llm.model.context import Cache
from llm.model.transformer import OutputLayer, Transformer
from llm.objectives.fused_loss import IGNORE_INDEX, fused_loss

_MAX_LOGITS_PER_CHUNK = 2**24


class Request(NamedTuple):
    """The token ids of a continuation to score, and of the context that precedes it."""

    context: list[int]  # at least one token
    continuation: list[int]


class Score(NamedTuple):
    """The result of a `Request`."""

    nll: float  # summed over the continuation's tokens
    is_greedy: bool  # whether greedy decoding gives this continuation; false unless `check_greedy` was set


class _Window(NamedTuple):
    """A part of a request that fits into one sequence of a forward pass."""

    request_index: int
    token_ids: list[int]  # one longer than the model's input, since the last is only a target
    num_scored: int  # how many tokens at the end belong to the continuation


def require_causal(net: Transformer) -> None:
    """Refuse a model that defines no left-to-right likelihood."""
    if net.head_spec.cond_dim is not None:
        raise UserError("A flow-matching model gives no likelihood of a continuation, so it cannot be scored on tasks.")


@torch.no_grad()
def score_continuations(
    net: Transformer,
    requests: Sequence[Request],
    batch_tokens: int,
    *,
    check_greedy: bool = False,
    sync_num_batches: Callable[[int], int] | None = None,
) -> list[Score]:
    """Score each request, in batches of about `batch_tokens` tokens.

    A sharded model needs every rank in every forward pass. `sync_num_batches` turns this rank's number of batches into
    the largest on any rank, and the difference is made up with dummy batches.
    """
    windows: list[_Window] = []
    for index, request in enumerate(requests):
        windows.extend(_split_into_windows(index, request, net.max_seq_len))
    batches = list(_batch_by_length(windows, batch_tokens))
    num_passes = len(batches) if sync_num_batches is None else sync_num_batches(len(batches))

    nlls = [0.0] * len(requests)
    is_greedy = [check_greedy] * len(requests)
    for batch in batches:
        for window, (nll, num_not_greedy) in zip(batch, _score_batch(net, batch, check_greedy), strict=True):
            nlls[window.request_index] += nll
            if num_not_greedy > 0:
                is_greedy[window.request_index] = False

    dummy_batch = [_Window(request_index=0, token_ids=[0, 0], num_scored=1)]
    for _ in range(num_passes - len(batches)):
        _score_batch(net, dummy_batch, check_greedy)
    return [Score(nll, greedy) for nll, greedy in zip(nlls, is_greedy, strict=True)]


def _split_into_windows(request_index: int, request: Request, max_seq_len: int) -> Iterator[_Window]:
    """A context that is too long is truncated on the left. A continuation that is too long takes several windows."""
    token_ids = request.context + request.continuation
    for first_scored in range(len(request.context), len(token_ids), max_seq_len):
        end = min(first_scored + max_seq_len, len(token_ids))
        start = max(end - max_seq_len - 1, 0)
        yield _Window(request_index, token_ids[start:end], num_scored=end - first_scored)


def _batch_by_length(windows: list[_Window], batch_tokens: int) -> Iterator[list[_Window]]:
    """Batch windows of similar length, to keep padding small. Each batch starts with its longest."""
    windows = sorted(windows, key=lambda window: len(window.token_ids), reverse=True)
    start = 0
    while start < len(windows):
        input_length = len(windows[start].token_ids) - 1
        batch_size = max(batch_tokens // input_length, 1)
        yield windows[start : start + batch_size]
        start += batch_size


def _score_batch(net: Transformer, batch: list[_Window], check_greedy: bool) -> list[list[float]]:
    """Return two numbers for each window: its summed loss, and how many of its scored tokens are not the argmax."""
    token_ids = torch.zeros(len(batch), len(batch[0].token_ids), dtype=torch.int64)
    labels = torch.full_like(token_ids, IGNORE_INDEX)
    for row, window in enumerate(batch):
        length = len(window.token_ids)
        token_ids[row, :length] = torch.tensor(window.token_ids)
        scored = slice(length - window.num_scored, length)
        labels[row, scored] = token_ids[row, scored]

    input_ids = token_ids[:, :-1].to(net.device)
    targets = labels[:, 1:].to(net.device)
    readout = functools.partial(_sum_per_sequence, targets=targets, check_greedy=check_greedy)
    cache = Cache(len(net.blocks)) if _needs_decoding_path(net) else None
    return net(input_ids, readout, cache=cache).tolist()


def _needs_decoding_path(net: Transformer) -> bool:
    """Whether to run the model with a cache, as in generation, although there is only one forward pass."""
    config = net.config
    if config.moe and config.moe.capacity_factor:
        return True  # experts then drop no tokens, so a score does not depend on the rest of the batch
    # On a GPU, these would otherwise compile an attention mask for each shape of batch.
    has_window = any(window is not None for window in net.attention_windows.values())
    has_custom_mask = has_window or config.positions == "alibi" or bool(config.attention_soft_cap)
    return has_custom_mask and net.device.type == "cuda"


def _sum_per_sequence(layer: OutputLayer, hidden: Tensor, targets: Tensor, check_greedy: bool) -> Tensor:
    """Return [batch, 2]: each sequence's summed loss, and its number of targets that are not the argmax."""
    is_scored = targets != IGNORE_INDEX
    scored_hidden = hidden[is_scored]
    scored_targets = targets[is_scored]

    per_token = torch.zeros(2, *targets.shape, dtype=torch.float64, device=targets.device)
    per_token[0, is_scored] = fused_loss(layer, scored_hidden, scored_targets).nll.double()
    if check_greedy:
        chunks = scored_hidden.split(max(_MAX_LOGITS_PER_CHUNK // layer.vocab_size, 1))
        predictions = torch.cat([layer.logits(chunk).argmax(dim=-1) for chunk in chunks])
        per_token[1, is_scored] = (predictions != scored_targets).double()
    return per_token.sum(dim=2).T
