"""Watch the routers over each global batch, and move their biases under loss-free balancing."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from composer import Callback, Logger, State

from llm.config.callbacks import LoadBalancingConfig
from llm.model.router import Router
from llm.model.transformer import Transformer
from llm.step import StepStatus

log = logging.getLogger("dalsegno")


class LoadBalancing(Callback):
    def __init__(self, net: Transformer, config: LoadBalancingConfig, status: StepStatus, tensor_degree: int) -> None:
        self.config, self.status, self.tensor_degree = config, status, tensor_degree
        self.routers = {int(name.split(".")[1]): m for name, m in net.named_modules() if isinstance(m, Router)}
        weight = next(iter(self.routers.values())).weight
        self.idle = torch.zeros(len(self.routers), len(weight), device=net.device)  # steps since each last had a token
        self._sums: torch.Tensor | int = 0

    def after_forward(self, state: State, logger: Logger) -> None:
        layers = state.outputs.routing.values()
        sums = [torch.cat([torch.stack([r.balance, r.entropy, r.dropped]), r.load]).detach() for r in layers]
        self._sums = self._sums + torch.stack(sums).double()

    def batch_end(self, state: State, logger: Logger) -> None:
        sums, self._sums, tokens = torch.as_tensor(self._sums), 0, state.batch["totals"]["tokens"]
        dist.all_reduce(sums)
        sums /= self.tensor_degree  # so many ranks route the same rows
        if self.status.skipped or not tokens:
            return
        loads = sums[:, 3:]
        for router, load in zip(self.routers.values(), loads, strict=True):
            if router.selection_bias is not None:
                router.selection_bias -= router.config.bias_step * (load - load.mean()).sign().float()
        self.idle = (self.idle + 1) * (loads == 0)
        step = int(state.timestamp.batch)
        if step % self.config.batch_interval == 0 or step == state.max_duration.value:
            self._report(sums.cpu(), tokens, logger)  # the only wait for the device

    def _report(self, sums: torch.Tensor, tokens: int, logger: Logger) -> None:
        (balance, entropy, dropped), loads = sums[:, :3].mean(dim=0).tolist(), sums[:, 3:]
        relative, idle = loads / loads.mean(dim=1, keepdim=True), self.idle.cpu()
        metrics: dict[str, Any] = {
            "moe/balance": balance / tokens,
            "moe/worst_imbalance": relative.max().item(),
            "moe/router_entropy": entropy / tokens,
            "moe/dropped_share": dropped / loads[0].sum().item(),
            "moe/dead_experts": int((idle >= self.config.dead_after).sum()),
        }
        for layer, load, steps in zip(self.routers, loads, idle, strict=True):
            metrics[f"moe/load/{layer}"] = load.long().tolist()
            just_died = (steps >= self.config.dead_after) & (
                steps < self.config.dead_after + self.config.batch_interval
            )
            if dead := just_died.nonzero().flatten().tolist():
                log.warning(
                    f"In block {layer}, the experts {dead} have had no token for {self.config.dead_after} steps."
                )
        logger.log_metrics(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"idle": self.idle.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.idle = self.idle.new_tensor(state["idle"])
