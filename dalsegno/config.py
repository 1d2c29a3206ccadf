"""The settings of one run."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from llm.config.base import Duration, Interval, Name, SaveInterval, Section, WallTime, parse_time, require
from llm.config.callbacks import CallbacksConfig, CustomConfig
from llm.config.data import DataConfig
from llm.config.loggers import LoggersConfig
from llm.config.model import ModelConfig
from llm.config.objective import NextTokenConfig, ObjectiveConfig
from llm.config.optim import AdamWConfig, DecayConfig, OptimizerConfig, SchedulerConfig
from llm.config.parallel import ParallelConfig
from llm.config.tasks import TaskConfig

SELECTIVE_BREAKS = (
    "selective cannot be compiled with MegaBlocks, or with experts under expert or tensor parallelism. "
    "Take full, or set compile=false"
)


class RunConfig(Section):
    run_name: Name
    seed: NonNegativeInt = 17
    max_seq_len: Annotated[int, Field(ge=2)]
    max_duration: Duration
    global_train_batch_size: PositiveInt
    device_train_microbatch_size: PositiveInt | Literal["auto"] | None = None

    device: Literal["auto", "cpu", "gpu"] = "auto"
    precision: Literal["auto", "fp32", "amp_bf16", "amp_fp16"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    compile_cache: str | None = None
    float8: Literal["tensorwise", "rowwise"] | None = None
    attention_kernel: Literal["auto", "flash", "cudnn", "efficient", "math", "flex"] = "auto"
    loss_kernel: Literal["auto", "triton", "torch"] = "auto"
    deterministic: bool = False

    eval_interval: Interval | None = "1000ba"
    eval_first: bool = False
    eval_subset_num_batches: int = -1
    eval_tasks: dict[Name, TaskConfig] = Field(default_factory=dict)
    console_log_interval: Interval = "10ba"

    save_folder: str | None
    save_interval: SaveInterval | None = "1000ba"
    save_num_checkpoints_to_keep: int = 3
    save_keep_every: PositiveInt | None = None
    save_keep_best: bool = False
    autoresume: bool = True
    load_path: str | None = None
    load_weights_only: bool = False
    load_average: Name | None = None

    time_limit: WallTime | None = None
    store_timeout: WallTime = "10m"
    step_timeout: WallTime = "15m"
    startup_timeout: WallTime = "1h"

    model: ModelConfig
    objective: ObjectiveConfig = NextTokenConfig()
    data: DataConfig
    optimizer: OptimizerConfig = AdamWConfig()
    scheduler: SchedulerConfig = DecayConfig()
    parallelism: ParallelConfig = ParallelConfig()
    callbacks: CallbacksConfig = CallbacksConfig()
    algorithms: dict[Name, CustomConfig | None] = Field(default_factory=dict)
    loggers: LoggersConfig = LoggersConfig()

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {"save_folder": f"runs/{values.get('run_name')}", **values}
        optimizer, scheduler = values.get("optimizer"), values.get("scheduler", {})
        if isinstance(optimizer, dict) and optimizer.get("name") == "schedule_free" and isinstance(scheduler, dict):
            values["scheduler"] = {"name": "constant", **scheduler}
        for key in ("objective", "optimizer", "scheduler"):
            if isinstance(values.get(key), dict):
                values[key] = {"name": cls.model_fields[key].default.name, **values[key]}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        keep, subset = self.save_num_checkpoints_to_keep, self.eval_subset_num_batches
        require(
            (keep == -1 or keep > 0, "save_num_checkpoints_to_keep", "must be 1 or more, or -1 for all"),
            (subset == -1 or subset > 0, "eval_subset_num_batches", "must be 1 or more, or -1 for all"),
            (self.load_path or not self.load_weights_only, "load_weights_only", "needs load_path"),
            (self.load_weights_only or not self.load_average, "load_average", "needs load_weights_only"),
            (self.save_folder != "", "save_folder", "is empty; give a folder, or null to store nothing"),
            *self._combinations(),
        )
        # Counts in tokens and epochs wait for the data; those in batches can be checked now.
        spans = [self.scheduler.t_warmup, getattr(self.scheduler, "t_decay", "0ba")]
        if self.max_duration.endswith("ba") and all(span.endswith(("ba", "dur")) for span in spans):
            self.phases(Clock(self, tokens_per_step=1, steps_per_epoch=1))
        return self

    def _combinations(self) -> list[tuple[object, str, str]]:
        """The few settings of different sections that do not go together."""
        model, degree, heads = self.model, self.parallelism.expert_degree, getattr(self.objective, "heads", 1)
        experts, spectral = model.moe.num_experts if model.moe else 1, "spectral" in model.mixers
        unlearnable = self.objective.name == "flow_matching" and model.init.residual == "zero"
        board = self.loggers.tensorboard
        split, attends = self.parallelism.tensor_degree, set(model.mixers) != {"spectral"}
        return [
            (
                not attends or model.kv_heads % split == 0,
                "parallelism.tensor_degree",
                f"must divide the {model.kv_heads} key-value heads",
            ),
            (self.compile is not True or not self.selective_would_break, "parallelism.recompute", SELECTIVE_BREAKS),
            (
                self.loss_kernel != "triton" or split == 1,
                "loss_kernel",
                "triton cannot split the vocabulary over ranks",
            ),
            (
                self.save_folder or not self.callbacks.profiler,
                "callbacks.profiler",
                "needs a save_folder for its traces",
            ),
            (not board or board.log_dir or self.save_folder, "loggers.tensorboard", "needs a log_dir or a save_folder"),
            (
                not self.eval_tasks or self.objective.name != "flow_matching",
                "eval_tasks",
                "a flow gives no likelihood of an ending",
            ),
            (experts % degree == 0, "parallelism.expert_degree", f"{degree} does not divide model.moe.num_experts"),
            (heads <= model.n_layers, "objective.heads", f"each takes one of the {model.n_layers} layers"),
            (not (spectral and self.data.document_masking), "data.document_masking", "convolutions cross documents"),
            (
                not spectral or model.spectral.num_filters <= self.max_seq_len,
                "model.spectral.num_filters",
                "exceeds max_seq_len",
            ),
            (
                not unlearnable,
                "model.init.residual",
                "flow matching's gates start at zero too, so no block would learn",
            ),
        ]

    @property
    def selective_would_break(self) -> bool:
        moe, parallel = self.model.moe, self.parallelism
        breaks = moe is not None and (
            parallel.expert_degree * parallel.tensor_degree > 1 or moe.backend == "megablocks"
        )
        return breaks and self.parallelism.recompute == "selective"

    def phases(self, clock: "Clock") -> tuple[int, int]:
        """The steps of warm-up, and those of a final decay where the schedule has one."""
        warmup, decay = clock.steps(self.scheduler.t_warmup), clock.steps(getattr(self.scheduler, "t_decay", "0ba"))
        total = f"the run has {clock.total} steps"
        require(
            (warmup < clock.total or warmup == 1, "scheduler.t_warmup", f"takes {warmup} steps, and {total}"),
            (
                not decay or warmup >= clock.total or warmup + decay <= clock.total + 1,
                "scheduler.t_decay",
                f"overlaps the warm-up: {total}",
            ),
        )
        return warmup, decay

    def check_ranks(self, world: int, ranks_per_node: int) -> None:
        """Raise `Conflicts` if the run cannot be laid out on this many ranks."""
        replicas, shards = self.parallelism.degrees(world, ranks_per_node)
        batch, ranks, moe = self.global_train_batch_size, replicas * shards, self.model.moe
        copy, spread = shards * self.parallelism.tensor_degree, self.parallelism.expert_degree > 1
        even = not (moe and spread) or moe.num_experts * self.model.expert_size % copy == 0
        require(
            (batch % ranks == 0, "global_train_batch_size", f"{batch} rows do not divide among {ranks} ranks"),
            (even, "parallelism.expert_degree", f"the experts' total width must divide among the {copy} shards"),
        )


@dataclass(frozen=True)
class Clock:
    """Turns tokens, epochs and shares of the run into steps, so that all ranks and resumes agree on them."""

    config: RunConfig
    tokens_per_step: float
    steps_per_epoch: float

    @property
    def total(self) -> int:
        return self.steps(self.config.max_duration)

    def steps(self, time: str) -> int:
        amount, unit = parse_time(time)
        if unit == "dur":
            return math.ceil(amount * self.total)
        per_unit = {"ba": 1, "tok": 1 / self.tokens_per_step, "ep": self.steps_per_epoch}[unit]
        return math.ceil(float(amount) * per_unit * (1 - 1e-12))
