"""What a config needs of a device, and the largest microbatch that fits one."""

from functools import cached_property

import torch

from dalsegno.config.run import RunConfig
from dalsegno.planning.memory import Estimator, Memory, Need
from llm.config.parallel import ParallelConfig
from llm.model.transformer import Transformer
from llm.objectives.build import build_scoring_objective
from llm.optim.groups import describe_parameters

USABLE = 0.85  # of a device's memory; the rest is for the runtime, communication buffers and the estimate's error


class MemoryEstimator:
    def __init__(self, config: RunConfig, gpu: bool, dtype: torch.dtype, compile: bool) -> None:
        """The config's vocabulary size must be set."""
        self.config, self.gpu, self.dtype, self.compile = config, gpu, dtype, compile
        with torch.device("meta"):
            head_spec = build_scoring_objective(config.objective, config.model).head_spec
            self.net = Transformer(config.model, config.max_seq_len, head_spec)
        optimizer, count = config.optimizer, self.net.parameter_count()
        hidden = sum(member.parameter.numel() for member in describe_parameters(self.net) if member.role == "hidden")
        self.orthogonalised = hidden if optimizer.name == "muon" else 0
        states = int(optimizer.momentum > 0) if optimizer.name == "sgd" else 2
        self.optimizer_floats = states * count - self.orthogonalised

    @cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self.net, self.gpu, self.dtype)

    @property
    def checkpoint_bytes(self) -> int:
        copies = 1 + len(self.config.callbacks.averaging) + (self.config.optimizer.name == "schedule_free")
        buffers = sum(buffer.numel() for buffer in self.net.buffers())
        return 4 * (copies * self.net.parameter_count() + self.optimizer_floats + buffers)

    def memory(self, parallel: ParallelConfig, replicas: int, shards: int, microbatch: int) -> Memory:
        averages = sum(not (own.host_memory and self.gpu) for own in self.config.callbacks.averaging.values())
        state = self.optimizer_floats, self.orthogonalised, averages
        need = Need(parallel, shards, replicas, self.dtype, self.gpu, self.compile, *state)
        accumulates = microbatch * replicas * shards < self.config.global_train_batch_size
        return self._estimator.memory(need, microbatch, accumulates)

    def microbatch(self, parallel: ParallelConfig, replicas: int, shards: int, capacity: float) -> int | None:
        """The largest that fits and divides a rank's rows, so that every microbatch has the compiled shape."""
        rows = self.config.global_train_batch_size // (replicas * shards)
        sizes = (size for size in range(rows, 0, -1) if rows % size == 0)
        return next((n for n in sizes if self.memory(parallel, replicas, shards, n).total <= USABLE * capacity), None)
