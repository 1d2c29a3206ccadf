"""What a run builds once, however often it rolls back."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import torch

from dalsegno.config.errors import conflicts_as_user_error
from dalsegno.config.run import RunConfig
from dalsegno.planning.machine import Machine, configure_machine
from dalsegno.planning.sizing import MemoryEstimator
from dalsegno.training.kernel_choice import choose_kernels, describe_kernels
from dalsegno.training.loaders import Data, build_data, open_sources
from llm.config.optim import OptimizerConfig
from llm.errors import UserError
from llm.kernels.choice import Kernels
from llm.kernels.float8 import use_float8
from llm.kernels.hardware import peak_flops
from llm.model.feed_forwards.backends import choose_backend
from llm.model.transformer import Transformer
from llm.objectives.base import Objective
from llm.objectives.build import build_objective
from llm.optim.averages import WeightAverage
from llm.optim.groups import parameter_groups
from llm.parallel.mesh import ParallelDims, init_distributed
from llm.parallel.parallelize import parallelize
from llm.schedule import Schedule
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Setup:
    config: RunConfig
    machine: Machine
    parallel_dims: ParallelDims
    objective: Objective
    data: Data
    schedule: Schedule
    peak_flops: float  # of all ranks together
    peak_origin: str
    microbatch: int
    kernels: Kernels

    def as_recorded(self, state: dict[str, Any] | None) -> "Setup":
        """Another microbatch would round differently, so `auto` keeps a checkpoint's as long as that fits."""
        recorded = (state or {}).get("microbatch", self.microbatch)
        if self.config.device_train_microbatch_size != "auto" or recorded == self.microbatch:
            return self
        rows = self.config.global_train_batch_size // self.parallel_dims.dp_size
        if recorded < self.microbatch and rows % recorded == 0:
            return dataclasses.replace(self, microbatch=recorded)
        log.info(f"The microbatch was {recorded} rows, and on this layout it is {self.microbatch}.")
        return self

    def new_averages(self) -> dict[str, WeightAverage]:
        steps, chosen = self.schedule.to_steps, self.config.callbacks.averaging
        return {name: WeightAverage(own, steps(own.start), steps(own.period)) for name, own in chosen.items()}

    def build_model(self) -> LanguageModel:
        """This rank's share of the model, with its values not yet set."""
        with torch.device("meta"):
            net = Transformer(self.config.model, self.config.max_seq_len, self.objective.head_spec)
        if self.config.float8:
            use_float8(net, self.config.float8, self.parallel_dims.device, self.config.parallelism.tensor_degree)
        net.kernels = self.kernels
        parallelize(net, self.parallel_dims, self.machine.dtype, self.machine.compile)
        return LanguageModel(net, self.objective, self.machine.dtype, self.config.global_train_batch_size)


def build_setup(config: RunConfig) -> Setup:
    machine = configure_machine(config)
    if config.model.moe:
        # Refuses before any data is touched.
        choose_backend(config.model, machine.device, machine.dtype, config.parallelism.expert_degree)
    parallel_dims = init_distributed(config.parallelism, machine.device)
    config, sources = open_sources(config, parallel_dims.ranks)
    objective = build_objective(config.objective, config.model, config.seed)
    data = build_data(config, sources, objective, parallel_dims)
    rows = config.global_train_batch_size
    schedule = config.build_schedule(rows * data.train.tokens_per_sequence, data.train.sequences_per_epoch / rows)
    with conflicts_as_user_error():
        config.phases(schedule)
    rate, origin = peak_flops(machine.device, machine.dtype)
    microbatch = _microbatch(config, machine, parallel_dims)
    kernels = parallel_dims.ranks.on_rank_zero(lambda: choose_kernels(config, machine, microbatch))
    return Setup(
        config,
        machine,
        parallel_dims,
        objective,
        data,
        schedule,
        parallel_dims.ranks.sum([rate])[0],
        origin,
        microbatch,
        kernels,
    )


def _microbatch(config: RunConfig, machine: Machine, parallel_dims: ParallelDims) -> int:
    rows, wanted = config.global_train_batch_size // parallel_dims.dp_size, config.device_train_microbatch_size
    if wanted != "auto":
        return min(wanted or rows, rows)
    capacity = min(parallel_dims.ranks.all_gather(machine.memory))
    replicas = parallel_dims.dp_replicate_size
    shards = parallel_dims.dp_shard_size
    sizing = MemoryEstimator(config, machine.device.type == "cuda", machine.dtype, machine.compile)
    if fitting := sizing.microbatch(config.parallelism, replicas, shards, capacity):
        return fitting
    need = sizing.memory(config.parallelism, replicas, shards, 1).total
    raise UserError(
        f"device_train_microbatch_size: even one row takes about {need / 1e9:.3g} of a rank's {capacity / 1e9:.3g} GB. "
        "`dalsegno plan` suggests a layout that fits; a number in place of auto tries regardless."
    )


def summarize(setup: Setup, net: Transformer, folder: str) -> None:
    config, schedule, loader, machine = setup.config, setup.schedule, setup.data.train, setup.machine
    rows, tokens, count = (
        config.global_train_batch_size,
        schedule.total_steps * schedule.tokens_per_step,
        net.active_parameter_count(),
    )
    size = f"{config.model.n_layers} layers of width {config.model.d_model}"
    active = f", {count:,} active" if config.model.moe else ""
    how = [
        config.float8 and f"{config.float8} float8",
        *describe_kernels(setup.kernels),
        "compiled" if machine.compile else "not compiled",
    ]
    lines = [
        ("model", f"{net.parameter_count():,} parameters{active}; {size}"),
        ("layout", ", ".join(filter(None, [setup.parallel_dims.describe(), machine.precision, *how]))),
        ("batch", f"{rows} rows of {config.max_seq_len} tokens, {setup.microbatch} at a time on each rank"),
        ("duration", f"{schedule.total_steps:,} steps, {tokens:,.0f} tokens ({tokens / count:.1f} a parameter)"),
        ("optimizer", _rates(config.optimizer, net)),
        ("tokenizer", str(setup.data.tokenizer)),
    ]
    if moe := config.model.moe:
        backend = choose_backend(config.model, machine.device, machine.dtype, config.parallelism.expert_degree)[0]
        lines.insert(1, ("experts", f"{moe.top_k} of {moe.num_experts}, {moe.balance} balancing, {backend} back end"))
    repeated = []
    for (name, source), share in zip(loader.sources.items(), loader.shares, strict=True):
        passes, part = (
            schedule.total_steps * rows * share / source.num_sequences,
            share * source.num_tokens / source.num_sequences / loader.tokens_per_sequence,
        )
        mixed = f"{name} ({part:.0%} of tokens): " if len(loader.sources) > 1 else ""
        lines.append(("data", f"{mixed}{source.num_tokens:,} tokens, {passes:.2f} passes"))
        if passes > 1.01:
            repeated.append(f"{name} is seen {passes:.2f} times")
    sets = [f"{name}, {len(own)} batches" for name, own in setup.data.validation.items()]
    lines += [
        ("validation", "; ".join(sets) or "none"),
        ("MFU against", f"{_teraflops(setup.peak_flops)} TFLOP/s ({setup.peak_origin})"),
        ("saving to", folder),
    ]
    log.info("\n".join([f"Run {config.run_name}", *(f"  {label:<12}{text}" for label, text in lines)]))
    if repeated:
        log.warning(f"The run is longer than its data: {'; '.join(repeated)}.")
    spectral = config.model.spectral
    if set(config.model.mixers) == {"spectral"} and spectral.form == "original" and not spectral.use_hankel_l:
        log.warning("The original spectral form cancels odd lags, so without attention no token sees the one before.")


def _teraflops(flops: float) -> str:
    """Three digits for a CPU's fraction of a TFLOP/s, and no exponent for a cluster's thousands."""
    value = flops / 1e12
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _rates(config: OptimizerConfig, net: Transformer) -> str:
    roles: dict[float, dict[str, None]] = {}
    for group in parameter_groups(config, net):
        roles.setdefault(group["lr"], {})[group["role"]] = None
    rates = [f"{lr:g}" + f" ({', '.join(own)})" * (len(roles) > 1) for lr, own in roles.items()]
    return f"{config.name} at {', '.join(rates)}"
