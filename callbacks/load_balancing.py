"""Watch the routers over each global batch, and move their biases under loss-free balancing."""

import logging
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from composer import Callback, Logger, State

from llm.config.callbacks import LoadBalancingConfig
from llm.kernels.host_copy import HostCopy
from llm.model.feed_forwards.router import Router
from llm.model.transformer import Transformer
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")


class LoadBalancing(Callback):
    """Logs the experts' loads. It runs before `Gradients`, so that they reach the host during the step's one wait."""

    state_key = "LoadBalancing"

    def __init__(self, net: Transformer, config: LoadBalancingConfig, status: StepStatus, tensor_degree: int) -> None:
        self.config, self.status, self.tensor_degree = config, status, tensor_degree
        self.routers = {int(name.split(".")[1]): m for name, m in net.named_modules() if isinstance(m, Router)}
        weight = next(iter(self.routers.values())).weight
        self.idle = np.zeros((len(self.routers), len(weight)))  # steps since each expert last had a token
        # A row for each layer: balance, entropy, dropped assignments, and then each expert's load.
        self._sums = torch.zeros(len(self.routers), 3 + len(weight), dtype=torch.float64, device=net.device)
        self._on_host: HostCopy

    def before_train_batch(self, state: State, logger: Logger) -> None:
        self._sums.zero_()

    def after_forward(self, state: State, logger: Logger) -> None:
        layers = state.outputs.routing.values()
        sums = [torch.cat([torch.stack([r.balance, r.entropy, r.dropped]), r.load]).detach() for r in layers]
        self._sums += torch.stack(sums)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        dist.all_reduce(self._sums)
        self._sums /= self.tensor_degree  # so many ranks route the same rows
        self._on_host = HostCopy(self._sums)

    def batch_end(self, state: State, logger: Logger) -> None:
        tokens = state.batch["totals"]["tokens"]
        if self.status.skipped or not tokens:
            return
        for router, load in zip(self.routers.values(), self._sums[:, 3:], strict=True):
            if router.selection_bias is not None:
                router.selection_bias -= router.config.bias_step * (load - load.mean()).sign().float()
        sums = self._on_host.read()
        self.idle = (self.idle + 1) * (sums[:, 3:] == 0)
        step = int(state.timestamp.batch)
        if step % self.config.batch_interval == 0 or step == state.max_duration.value:
            self._report(sums, tokens, logger)

    def _report(self, sums: np.ndarray, tokens: int, logger: Logger) -> None:
        balance, entropy, dropped = sums[:, :3].mean(axis=0).tolist()
        loads = sums[:, 3:]
        metrics: dict[str, Any] = {
            "moe/balance": balance / tokens,
            "moe/worst_imbalance": float((loads / loads.mean(axis=1, keepdims=True)).max()),
            "moe/router_entropy": entropy / tokens,
            "moe/dropped_share": float(dropped / loads[0].sum()),
            "moe/dead_experts": int((self.idle >= self.config.dead_after).sum()),
        }
        for layer, load, steps in zip(self.routers, loads, self.idle, strict=True):
            metrics[f"moe/load/{layer}"] = load.astype(np.int64).tolist()
            just_died = (steps >= self.config.dead_after) & (
                steps < self.config.dead_after + self.config.batch_interval
            )
            if dead := np.flatnonzero(just_died).tolist():
                log.warning(
                    f"In block {layer}, the experts {dead} have had no token for {self.config.dead_after} steps."
                )
        logger.log_metrics(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"idle": self.idle.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.idle = np.array(state["idle"], dtype=np.float64)
