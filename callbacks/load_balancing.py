"""Log how evenly the routers spread each global batch over the experts."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from composer import Callback, Logger, State

from llm.config.callbacks import LoadBalancingConfig
from llm.training.step import RoutingTotals, StepStatus

log = logging.getLogger("dalsegno")


class LoadBalancing(Callback):
    """Logs the `moe/` metrics, and warns of experts that get no tokens. It only watches: `Update` moves the biases."""

    state_key = "LoadBalancing"

    def __init__(
        self, config: LoadBalancingConfig, status: StepStatus, block_indices: Sequence[int], num_experts: int
    ) -> None:
        """`block_indices` are those of the blocks that have experts."""
        self.config = config
        self.status = status
        self.block_indices = block_indices
        self.idle_steps = np.zeros((len(block_indices), num_experts))  # since each expert last had a token

    def batch_end(self, state: State, logger: Logger) -> None:
        routing = self.status.routing
        if routing is None:
            return
        self.idle_steps = np.where(routing.loads == 0, self.idle_steps + 1, 0.0)
        step = int(state.timestamp.batch)
        if step % self.config.batch_interval == 0 or step == state.max_duration.value:
            self._warn_of_newly_dead_experts()
            logger.log_metrics(self._metrics(routing, num_tokens=state.batch["totals"]["tokens"]))

    def _metrics(self, routing: RoutingTotals, num_tokens: int) -> dict[str, Any]:
        loads = routing.loads
        relative_loads = loads / loads.mean(axis=1, keepdims=True)
        assignments_per_router = loads[0].sum()
        is_dead = self.idle_steps >= self.config.dead_after
        metrics: dict[str, Any] = {
            "moe/balance": routing.balance / num_tokens,
            "moe/worst_imbalance": float(relative_loads.max()),
            "moe/router_entropy": routing.entropy / num_tokens,
            "moe/dropped_share": float(routing.dropped / assignments_per_router),
            "moe/dead_experts": int(is_dead.sum()),
        }
        for block_index, load in zip(self.block_indices, loads, strict=True):
            metrics[f"moe/load/{block_index}"] = load.astype(np.int64).tolist()
        return metrics

    def _warn_of_newly_dead_experts(self) -> None:
        dead_after = self.config.dead_after
        is_dead = self.idle_steps >= dead_after
        was_reported = self.idle_steps >= dead_after + self.config.batch_interval
        for block_index, is_newly_dead in zip(self.block_indices, is_dead & ~was_reported, strict=True):
            experts = np.flatnonzero(is_newly_dead).tolist()
            if experts:
                log.warning(f"In block {block_index}, the experts {experts} have had no token for {dead_after} steps.")

    def state_dict(self) -> dict[str, Any]:
        return {"idle": self.idle_steps.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.idle_steps = np.array(state["idle"], dtype=np.float64)
