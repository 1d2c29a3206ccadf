"""Set up the device, the process groups and the data, once for each process."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

import torch

from dalsegno.config.errors import conflicts_as_user_error
from dalsegno.config.run import RunConfig
from dalsegno.planning.machine import Machine, configure_machine
from dalsegno.planning.sizing import MemoryEstimator
from dalsegno.training.kernel_choice import choose_kernels
from dalsegno.training.kernel_trials import KernelWorkload
from dalsegno.training.loaders import Data, build_loaders, open_datasets, open_sources, with_vocab_size
from llm.config.base import seconds
from llm.data.stream.loader import measure_steps
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.kernels.choice import Kernels
from llm.kernels.float8 import use_float8
from llm.kernels.hardware import peak_flops
from llm.locate import read_starting_model
from llm.model.build import check_sublayers
from llm.model.causality import check_causality
from llm.model.feed_forwards.backends import choose_backend
from llm.model.transformer import Transformer
from llm.objectives.base import Objective
from llm.objectives.build import build_objective
from llm.parallel.mesh import ParallelDims, init_distributed
from llm.parallel.parallelize import parallelize
from llm.schedule import EvalSchedule, Schedule
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Setup:
    """The device, process groups, data loaders and schedule. Built once per process, and reused after a rollback."""

    config: RunConfig  # with `model.vocab_size` filled in
    machine: Machine
    parallel_dims: ParallelDims
    objective: Objective
    data: Data
    schedule: Schedule
    eval_schedule: EvalSchedule
    peak_flops: float  # of all ranks together
    peak_flops_origin: str  # where that figure comes from, for the summary
    microbatch_size: int
    kernels: Kernels

    def build_model(self) -> LanguageModel:
        """This rank's shard of the model, with its values not yet set."""
        config = self.config
        with torch.device("meta"):
            net = Transformer(config.model, config.max_seq_len, self.objective.head_spec)
        if config.float8:
            use_float8(net, config.float8, self.parallel_dims.device, self.parallel_dims.tp_size)
        net.kernels = self.kernels
        parallelize(net, self.parallel_dims, self.machine.dtype, self.machine.compile)
        return LanguageModel(net, self.objective, self.machine.dtype)

    def with_stored_microbatch_size(self, stored_state: dict[str, Any] | None) -> "Setup":
        """Under `auto`, keep a checkpoint's microbatch size as long as it fits. Another would round differently."""
        if stored_state is None or self.config.device_train_microbatch_size != "auto":
            return self
        stored_size = stored_state.get("microbatch", self.microbatch_size)
        if stored_size == self.microbatch_size:
            return self
        local_batch_size = self.schedule.at(stored_state["step"]).global_batch_size // self.parallel_dims.dp_size
        if stored_size < self.microbatch_size and local_batch_size % stored_size == 0:
            return dataclasses.replace(self, microbatch_size=stored_size)
        log.info(f"The microbatch was {stored_size} sequences, and on this layout it is {self.microbatch_size}.")
        return self


def build_setup(config: RunConfig) -> Setup:
    """Join the other ranks, open or prepare the data, and choose the microbatch size and the kernels."""
    machine = configure_machine(config)
    if config.model.moe:
        # Called for its check, so that an unusable back end is refused before any data is touched.
        choose_backend(config.model, machine.device, machine.dtype, config.parallelism.expert_degree)
    parallel_dims = init_distributed(config.parallelism, machine.device)
    ranks = parallel_dims.ranks

    def load_path_tokenizer() -> Tokenizer:
        return read_starting_model(config.save_folder, config.load_path or "", lambda stored: stored.tokenizer())

    stage = config.first_stage
    store_timeout = seconds(config.store_timeout)
    model_tokenizer = load_path_tokenizer if config.load_path else None
    sources = open_sources(config.data, stage.seq_len, model_tokenizer, store_timeout, ranks)
    config = config.model_copy(update={"model": with_vocab_size(config.model, sources.tokenizer)})
    datasets = open_datasets(config.data, sources, stage.seq_len, store_timeout, ranks)

    step_sizes = [measure_steps(datasets.train, stage) for stage in config.resolved_stages]
    with conflicts_as_user_error():
        schedule = config.build_schedule(step_sizes)
        config.phases(schedule)  # checks that the warm-up and the decay fit into the run
    eval_interval = None if config.eval_interval is None else schedule.every(config.eval_interval)

    objective = build_objective(config.objective, config.model, config.seed)
    check_sublayers(config.model, objective.head_spec.causal, config.data.document_masking)
    check_causality(config.model, config.max_seq_len, objective.head_spec)
    data = build_loaders(
        config.data,
        sources,
        datasets,
        schedule,
        objective,
        parallel_dims,
        vocab_size=config.model.vocab_size or 0,
        seed=config.seed,
        max_validation_batches=config.eval_subset_num_batches,
    )

    local_peak_flops, peak_flops_origin = peak_flops(machine.device, machine.dtype)
    microbatch_size = _choose_microbatch_size(config, machine, parallel_dims)
    workload = KernelWorkload.from_config(config, machine, microbatch_size)
    kernels = ranks.on_rank_zero(lambda: choose_kernels(workload))
    return Setup(
        config=config,
        machine=machine,
        parallel_dims=parallel_dims,
        objective=objective,
        data=data,
        schedule=schedule,
        eval_schedule=EvalSchedule(config.eval_first, eval_interval, schedule.total_steps),
        peak_flops=ranks.sum([local_peak_flops])[0],
        peak_flops_origin=peak_flops_origin,
        microbatch_size=microbatch_size,
        kernels=kernels,
    )


def _choose_microbatch_size(config: RunConfig, machine: Machine, parallel_dims: ParallelDims) -> int:
    """The configured size, or under `auto` the largest that is estimated to fit on every rank."""
    local_batch_size = config.first_stage.global_batch_size // parallel_dims.dp_size
    configured_size = config.device_train_microbatch_size
    if configured_size is None:
        return local_batch_size
    if configured_size != "auto":
        return min(configured_size, local_batch_size)

    capacity = min(parallel_dims.ranks.all_gather(machine.memory))
    replicas = parallel_dims.dp_replicate_size
    shards = parallel_dims.dp_shard_size
    estimator = MemoryEstimator(config, machine.device.type == "cuda", machine.dtype, machine.compile)
    largest_size = estimator.microbatch(config.parallelism, replicas, shards, capacity)
    if largest_size:
        return largest_size
    needed = estimator.memory(config.parallelism, replicas, shards, 1).total
    raise UserError(
        f"device_train_microbatch_size: even one sequence takes about {needed / 1e9:.3g} of a rank's "
        f"{capacity / 1e9:.3g} GB. `dalsegno plan` suggests a layout that fits; a number in place of auto tries "
        "regardless."
    )
