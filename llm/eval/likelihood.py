"""How likely a causal model finds each ending after its context."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llm.errors import UserError
from llm.model.context import Cache
from llm.model.transformer import OutputLayer, Transformer
from llm.objectives.fused_loss import IGNORE, fused_loss

_LOGITS_AT_ONCE = 2**24


class Request(NamedTuple):
    context: list[int]  # at least one id
    ending: list[int]


class Score(NamedTuple):
    nll: float
    greedy: bool  # whether greedy decoding gives this ending; false unless asked for


class _Row(NamedTuple):
    request: int
    ids: list[int]  # one more than the model is given
    scored: int  # how many at the end


def require_causal(net: Transformer) -> None:
    if net.role.cond_dim is not None:
        raise UserError("A flow-matching model gives no likelihood of an ending, so it cannot be scored on tasks.")


@torch.no_grad()
def score(
    net: Transformer,
    requests: Sequence[Request],
    batch_tokens: int,
    *,
    greedy: bool = False,
    agree: Callable[[int], int] = lambda passes: passes,
) -> list[Score]:
    """`agree` turns this rank's number of forward passes into that of all, since a sharded model needs every rank."""
    rows = [row for index, request in enumerate(requests) for row in _rows(index, request, net.max_seq_len)]
    batches = list(_batches(rows, batch_tokens))
    nll, strays = [0.0] * len(requests), [not greedy] * len(requests)
    for number in range(agree(len(batches))):
        batch = batches[number] if number < len(batches) else []
        for row, (own, missed) in zip(batch, _run(net, batch or [_Row(0, [0, 0], 1)], greedy), strict=False):
            nll[row.request] += own
            strays[row.request] |= missed > 0
    return [Score(own, not strayed) for own, strayed in zip(nll, strays, strict=True)]


def _rows(index: int, request: Request, length: int) -> Iterator[_Row]:
    """A context loses its start if it must. An ending longer than the model's row is scored in pieces."""
    ids = request.context + request.ending
    for start in range(len(request.context), len(ids), length):
        end = min(start + length, len(ids))
        yield _Row(index, ids[max(end - length - 1, 0) : end], end - start)


def _batches(rows: list[_Row], tokens: int) -> Iterator[list[_Row]]:
    """Rows of like length go together, so that little is padding."""
    rows, at = sorted(rows, key=lambda row: -len(row.ids)), 0
    while at < len(rows):
        count = max(tokens // (len(rows[at].ids) - 1), 1)
        yield rows[at : at + count]
        at += count


def _run(net: Transformer, rows: list[_Row], greedy: bool) -> list[list[float]]:
    """Each row's summed loss, and how many of its scored tokens were not the likeliest."""
    ids = torch.zeros(len(rows), len(rows[0].ids), dtype=torch.int64)
    targets = torch.full_like(ids, IGNORE)
    for at, (_, own, scored) in enumerate(rows):
        ids[at, : len(own)] = torch.tensor(own)
        targets[at, len(own) - scored : len(own)] = torch.tensor(own[-scored:])
    config, device = net.config, net.device
    readout = functools.partial(_read_out, targets=targets[:, 1:].to(device), greedy=greedy)
    # As in decoding: experts then drop no token, whatever else is in the batch, and no mask is compiled for each shape.
    masked = "window" in config.mixers or config.positions == "alibi" or config.attention_soft_cap
    decoding = (config.moe and config.moe.capacity_factor) or (masked and device.type == "cuda")
    return net(ids[:, :-1].to(device), readout, cache=Cache(len(net.blocks)) if decoding else None).tolist()


def _read_out(layer: OutputLayer, hidden: Tensor, targets: Tensor, greedy: bool) -> Tensor:
    scored = targets != IGNORE
    hidden, wanted = hidden[scored], targets[scored]
    values = torch.zeros(2, *targets.shape, dtype=torch.float64, device=targets.device)
    values[0, scored] = fused_loss(layer, hidden, wanted).nll.double()
    if greedy:
        parts = hidden.split(max(_LOGITS_AT_ONCE // layer.vocab_size, 1))
        values[1, scored] = (torch.cat([layer.logits(part).argmax(dim=-1) for part in parts]) != wanted).double()
    return values.sum(dim=2).T
