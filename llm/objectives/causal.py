"""`CausalObjective`, the base class for a user's own objective. B sequences, L tokens, V token ids."""

import abc

import torch
import torch.nn.functional as F
from torch import Tensor

from llm.batch import Batch
from llm.errors import UserError
from llm.model.transformer import HeadSpec, OutputLayer, Transformer
from llm.objectives.base import LossOutput, global_count, with_router_losses
from llm.objectives.fused_loss import IGNORE_INDEX
from llm.objectives.next_token import shifted_targets

_RESERVED_TERMS = ("total", "balance", "router_z", "worst_rank")  # the run itself logs these under `loss/train/`


class CausalObjective(abc.ABC):
    """A loss of the user's own for a causal language model. Subclasses write `token_losses`, and may write `transform`.

    This class sums the token losses and divides by the number of targets in the global batch, so the gradient is the
    same for any microbatch size and any number of ranks. Validation reports the plain cross-entropy.
    """

    head_spec = HeadSpec()

    @abc.abstractmethod
    def token_losses(self, logits: Tensor, batch: Batch) -> Tensor | dict[str, Tensor]:
        """Return the loss [B, L] of each position, given a microbatch and its float32 logits [B, L, V].

        `batch["targets"]` [B, L] has the next token at each position. Where that is -100, the loss is left out.
        The values of a dict are added up, and each is logged as `loss/train/<key>`.
        """

    def transform(self, batch: Batch) -> Batch:
        """Change a rank's `input_ids` or `labels`, or add tensors [B, ...], before the labels are shifted.

        This runs on the host, in a loader thread, for validation batches too. Seed anything random from
        `batch["places"]`, or a resumed run will differ.
        """
        return batch

    def prepare(self, batch: Batch) -> Batch:
        shape = batch["input_ids"].shape
        documents = batch["documents"].clone() if "documents" in batch else None
        batch = self.transform(batch)
        self._check_transformed(batch, shape)
        if documents is not None and not torch.equal(batch.get("documents", documents), documents):
            # The bound may no longer hold, and flash attention would leave the tokens beyond it uninitialised.
            batch.pop("max_documents", None)
        targets = shifted_targets(batch, num_heads=1)[:, 0]
        counts = batch["counts"] | {"targets": int((targets != IGNORE_INDEX).sum())}
        return {**batch, "targets": targets, "counts": counts}

    def __call__(self, net: Transformer, batch: Batch) -> LossOutput:
        logits, routing = net(
            batch["input_ids"],
            _logits,
            documents=batch.get("documents"),
            max_documents=batch.get("max_documents"),
            lengths=batch["lengths"],
            with_routing=True,
        )
        targets = batch["targets"]
        token_nll = F.cross_entropy(
            logits.detach().flatten(0, 1), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="none"
        )
        sequence_nll = token_nll.view(targets.shape).sum(dim=1) if "sources" in batch else None

        is_scored = targets != IGNORE_INDEX
        count = global_count(batch, "targets")
        terms = {}
        for name, losses in self._named_token_losses(logits, batch).items():
            terms[name] = losses.float().where(is_scored, 0.0).sum() / count
        loss = torch.stack(list(terms.values())).sum()
        output = LossOutput(loss, terms, token_nll.sum(), routing, sequence_nll=sequence_nll)
        return with_router_losses(net, batch, output)

    def _named_token_losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Call `token_losses`, and refuse a result that would broadcast, such as a mean."""
        method = f"{type(self).__name__}.token_losses"
        result = self.token_losses(logits, batch)
        named_losses = result if isinstance(result, dict) and result else {"language": result}
        checked = {}
        for name, losses in named_losses.items():
            if name in _RESERVED_TERMS:
                raise UserError(f"{method} returned the key {name!r}, which the run logs itself. Choose another.")
            if not isinstance(losses, Tensor) or losses.shape != batch["targets"].shape:
                raise UserError(
                    f"{method} must return one loss for each position, of shape {list(batch['targets'].shape)}, "
                    f"and returned {_describe(losses)}. Do not sum or average them: the base class does that."
                )
            checked[name] = losses
        return checked

    def _check_transformed(self, batch: Batch, shape: torch.Size) -> None:
        """Refuse a batch that could not be split into microbatches, or whose counts could not be summed."""
        method = f"{type(self).__name__}.transform"
        if not isinstance(batch, dict):
            raise UserError(f"{method} must return the batch, and returned {_describe(batch)}.")
        if batch["input_ids"].shape != shape or batch["labels"].shape != shape:
            raise UserError(f"{method} must keep the shape of input_ids and labels, {list(shape)}.")
        for key, value in batch.items():
            if isinstance(value, Tensor) and value.shape[:1] != shape[:1]:
                raise UserError(
                    f"{method} set {key!r} to {_describe(value)}. Tensors are split into microbatches, so each "
                    f"needs one entry for each of the {shape[0]} sequences."
                )
        for name, count in batch["counts"].items():
            if not isinstance(count, int):
                raise UserError(f"{method} set counts[{name!r}] to {_describe(count)}. Counts are Python ints.")


def _logits(layer: OutputLayer, hidden: Tensor) -> Tensor:
    """The full logits, for a loss that is computed from them in ordinary torch."""
    # A copy, not a view: changing a view in place would drop the backward hooks on it, FSDP's and the one below.
    logits = layer.logits(hidden).clone()
    if layer.vocab_shard is not None and logits.requires_grad:
        # Each tensor-parallel rank computes the same loss, and the all-gather's backward pass adds their gradients.
        num_ranks = layer.vocab_shard.size
        logits.register_hook(lambda gradient: gradient / num_ranks)
    return logits


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"
