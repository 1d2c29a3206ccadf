"""Log the training loss of each data source."""

import numpy as np
import torch
from composer import Callback, Logger, State
from torch import Tensor

from llm.host_copy import HostCopy
from llm.objectives.fused_loss import IGNORE_INDEX
from llm.parallel.mesh import ParallelDims


class SourceLosses(Callback):
    """Logs `loss/train/source/<name>`, the mean loss of a source's targets, in each step that has some.

    It runs ahead of `Update`, so that the sequences' losses reach the host during that callback's wait for the device.
    """

    state_key = "dalsegno.source_losses"

    def __init__(self, names: list[str], parallel_dims: ParallelDims) -> None:
        self.names = names  # in the order that `batch["sources"]` counts them
        self.parallel_dims = parallel_dims
        self._microbatch_losses: list[Tensor] = []
        self._sequence_losses: HostCopy | None = None

    def after_forward(self, state: State, logger: Logger) -> None:
        self._microbatch_losses.append(state.outputs.sequence_nll)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        self._sequence_losses = HostCopy(torch.cat(self._microbatch_losses))
        self._microbatch_losses = []

    def batch_end(self, state: State, logger: Logger) -> None:
        assert self._sequence_losses is not None
        num_sources = len(self.names)
        sources = state.batch["sources"].numpy()  # the whole batch is on the host
        sequence_targets = (state.batch["targets"] != IGNORE_INDEX).sum(dim=1).numpy()
        local_losses = np.bincount(sources, self._sequence_losses.read(), num_sources)
        local_targets = np.bincount(sources, sequence_targets, num_sources)
        sums = self.parallel_dims.dp_sum([*local_losses.tolist(), *local_targets.tolist()])

        metrics = {}
        for name, loss, num_targets in zip(self.names, sums[:num_sources], sums[num_sources:], strict=True):
            if num_targets:
                metrics[f"loss/train/source/{name}"] = loss / num_targets
        logger.log_metrics(metrics)
