"""Muon (Jordan et al., 2024) for the hidden matrices and AdamW for the rest, as one optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from llm.config.optim import MuonConfig
from llm.optim.groups import ParameterInfo
from llm.parallel.matrices import ShardedMatrixMap
from llm.parallel.mesh import ParallelDims
from llm.parallel.shards import local_shard

COEFFICIENTS = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz steps, which bring the singular values of each matrix in [N, rows, columns] near to 1."""
    a, b, c = COEFFICIENTS
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(ITERATIONS):
        # The smaller of the two Gram matrices. A tall matrix is multiplied from the right, so it is never transposed.
        gram = x.mT @ x if tall else x @ x.mT
        gram = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, gram, beta=a) if tall else torch.baddbmm(x, gram, x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Updates the groups whose role is `hidden` with orthogonalised momentum, and the others with AdamW."""

    def __init__(
        self,
        groups: list[dict[str, Any]],
        config: MuonConfig,
        members: list[ParameterInfo],
        parallel_dims: ParallelDims | None = None,
    ) -> None:
        super().__init__(groups, {})
        self.config = config
        # It shares the groups and the state with this optimizer, so schedulers and checkpoints see one.
        others = [group for group in self.param_groups if group["role"] != "hidden"]
        self._adamw = torch.optim.AdamW(others, betas=config.betas, eps=config.eps, fused=True)
        self._adamw.state = self.state

        group_of = {parameter: group for group in self.param_groups for parameter in group["params"]}
        self._hidden = [(member, group_of[member.parameter]) for member in members if member.role == "hidden"]
        device = parallel_dims.device if parallel_dims else members[0].parameter.device
        self._dtype = torch.bfloat16 if device.type == "cuda" and torch.cuda.is_bf16_supported(False) else torch.float32
        self._work = ShardedMatrixMap([(member.parameter, member.rows) for member, _ in self._hidden], parallel_dims)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        self._adamw.step()
        if any(member.parameter.grad is not None for member, _ in self._hidden):  # a skipped step has none
            self._step_hidden()
        return loss

    @torch.no_grad()
    def _step_hidden(self) -> None:
        parameters = [member.parameter for member, _ in self._hidden]
        for parameter in parameters:
            if "momentum" not in self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        values = [local_shard(p) for p in parameters]
        momenta = [local_shard(self.state[p]["momentum"]) for p in parameters]
        # A frozen matrix takes part, since the ranks' shares of the work are fixed, and is left as it is.
        grads = [torch.zeros_like(local_shard(p)) if p.grad is None else local_shard(p.grad) for p in parameters]
        torch._foreach_lerp_(momenta, grads, 1 - self.config.momentum)
        self._decay_hidden()

        def nesterov(index: int, rows: slice) -> Tensor:
            return grads[index][rows].lerp(momenta[index][rows], self.config.momentum)

        def descend(index: int, rows: slice, update: Tensor) -> None:
            member, group = self._hidden[index]
            if member.parameter.grad is not None:
                value = values[index][rows]
                value.add_(update.to(value.device), alpha=-group["lr"] * self._scale(member))

        self._work.apply(orthogonalize, nesterov, descend, self._dtype)

    def _decay_hidden(self) -> None:
        for group in self.param_groups:
            if group["role"] != "hidden" or not group["weight_decay"]:
                continue
            values = [local_shard(parameter) for parameter in group["params"] if parameter.grad is not None]
            if values:
                torch._foreach_mul_(values, 1 - group["lr"] * group["weight_decay"])

    def _scale(self, member: ParameterInfo) -> float:
        rows, columns = member.rows, member.parameter.shape[1]
        if self.config.scale == "adamw":
            return 0.2 * max(rows, columns) ** 0.5
        return max(1, columns / rows if member.transposed else rows / columns) ** 0.5
