"""Discrete flow matching (Gat et al., arXiv 2407.15595; Shaul et al., arXiv 2412.03487).

Time 0 is noise and time 1 is data. At time t each position holds its data token with probability t^n.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from llm.model.transformer import HeadSpec, Transformer
from llm.objectives.base import Batch, LossOutput, outcome, total
from llm.objectives.fused_loss import IGNORE_INDEX, fused_loss
from llm.seeds import derive_seed

if TYPE_CHECKING:
    from llm.config.objective import FlowMatchingConfig

EPSILON = 1e-3  # the jump rate diverges at time 1
_GOLDEN = (5**0.5 - 1) / 2


class FlowMatching:
    def __init__(self, config: FlowMatchingConfig, vocab_size: int, seed: int = 0) -> None:
        """The mask, where the source is one, has the id `vocab_size`."""
        self.config, self.vocab_size, self.seed = config, vocab_size, seed
        self.head_spec = HeadSpec(cond_dim=config.cond_dim, extra_ids=int(config.source == "mask"))
        self.end = 1 - EPSILON if config.loss == "generalized_kl" else 1.0

    def jump_rate(self, time: Tensor) -> Tensor:
        n, time = self.config.exponent, time.double()
        return n * time ** (n - 1) / (1 - time**n)

    def source(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        if self.config.source == "mask":
            return torch.full(shape, self.vocab_size, device=generator.device)
        return torch.randint(self.vocab_size, shape, generator=generator, device=generator.device)

    def prepare(self, batch: Batch) -> Batch:
        """A row's noise follows from its place in the stream, so it is new each epoch and the same on any layout."""
        places, targets = batch["places"], batch["labels"]
        if "validation" in batch:
            # The same at every validation, and with times spread evenly over any number of rows.
            generators = _generators(places, "validation")
            time = ((places.double() + 0.5) * _GOLDEN % 1).float()
        else:
            generators = _generators(places, self.seed)
            time = torch.stack([torch.rand((), generator=generator) for generator in generators])
        time = (time * self.end).clamp(min=1e-6)  # for n < 1 the rate diverges at time 0 too
        noised = self._noised(batch["input_ids"], targets, time**self.config.exponent, generators)
        counts = batch["counts"] | {"targets": int((targets != IGNORE_INDEX).sum())}
        padded = bool((batch["lengths"] < targets.shape[1]).any())
        return batch | {"targets": targets, "noised": noised, "time": time, "padded": padded, "counts": counts}

    def __call__(self, net: Transformer, batch: Batch) -> LossOutput:
        rate = self.jump_rate(batch["time"]) if self.config.loss == "generalized_kl" else None
        summed, routing = self._loss(net, batch, batch["noised"], batch["time"], rate)
        loss = summed / total(batch, "targets")
        result = outcome(net, batch, loss, {"language": loss}, summed.detach(), routing)
        return result._replace(bound=self.elbo(net, batch)) if "validation" in batch else result

    @torch.no_grad()
    def elbo(self, net: Transformer, batch: Batch) -> Tensor:
        """An estimate of an upper bound on the summed negative log-likelihood, unbiased for any number of levels."""
        levels, device = self.config.elbo_levels, batch["targets"].device
        ids, targets, generators = (
            batch["input_ids"].cpu(),
            batch["targets"].cpu(),
            _generators(batch["places"], "elbo"),
        )
        shift = torch.stack([torch.rand((), generator=generator, dtype=torch.float64) for generator in generators])
        bound = torch.zeros((), device=device)
        for level in range(levels):
            keep = (1 - EPSILON) * ((level / levels + shift) % 1)
            noised, time = self._noised(ids, targets, keep, generators), (keep ** (1 / self.config.exponent)).float()
            bound += self._loss(net, batch, noised.to(device), time.to(device), (1 / (1 - keep)).to(device))[0]
        return bound / levels  # NaN with no levels, which stands for "not computed"

    def _noised(self, ids: Tensor, targets: Tensor, keep: Tensor, generators: list[torch.Generator]) -> Tensor:
        """Tokens that are not scored, such as a prompt's, stay as they are."""
        draws = torch.stack([torch.rand(ids.shape[1], generator=generator) for generator in generators])
        noise = torch.stack([self.source((ids.shape[1],), generator) for generator in generators])
        return ids.where(targets == IGNORE_INDEX, targets.where(draws < keep[:, None], noise))

    def _loss(
        self, net: Transformer, batch: Batch, noised: Tensor, time: Tensor, rate: Tensor | None
    ) -> tuple[Tensor, dict]:
        """The summed cross-entropy, or given each row's rate, the generalized KL."""
        readout = functools.partial(fused_loss, targets=batch["targets"])
        if rate is not None:
            readout = functools.partial(readout, current=noised, weights=rate[:, None].expand_as(noised))
        # Without padding, attention needs no mask and takes its fastest kernel.
        scores, routing = net(
            noised,
            readout,
            documents=batch.get("documents"),
            max_documents=batch.get("max_documents"),
            lengths=batch["lengths"] if batch["padded"] else None,
            time=time,
            with_routing=True,
        )
        return scores.total, routing


def _generators(places: Tensor, stream: object) -> list[torch.Generator]:
    return [torch.Generator().manual_seed(derive_seed(stream, "noise", place)) for place in places.tolist()]
