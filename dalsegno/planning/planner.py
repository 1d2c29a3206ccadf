"""`dalsegno plan`: a run's sizes, memory and time, with no device and no data."""

import contextlib
import datetime
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from dalsegno.config.errors import conflicts_as_user_error
from dalsegno.config.run import RunConfig
from dalsegno.planning.machine import DTYPES
from dalsegno.planning.sizing import USABLE, MemoryEstimator
from llm.config.base import Conflicts
from llm.config.parallel import ParallelConfig
from llm.data.dataset import open_dataset
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from llm.kernels.hardware import GPUS, data_sheet, measured_flops
from llm.parallel.tensor import check_tensor_parallel


@dataclass(frozen=True)
class Cluster:
    name: str
    count: int
    per_node: int
    memory: float  # bytes of one device
    flops: float

    @property
    def gpu(self) -> bool:
        return self.name != "cpu"


def describe_cluster(name: str, count: int, per_node: int, memory_gb: float | None, tflops: float | None) -> Cluster:
    per_node = min(per_node, count)
    if name.lower() == "cpu":
        rate = tflops * 1e12 if tflops else measured_flops(torch.device("cpu"), torch.float32) / per_node
        return Cluster(
            "cpu", count, per_node, memory_gb * 1e9 if memory_gb else psutil.virtual_memory().total / per_node, rate
        )
    sheet = data_sheet(name)
    if sheet is None and not (memory_gb and tflops):
        raise UserError(f"--device {name} is not one of cpu, {', '.join(GPUS)}. Give its --memory-gb and --tflops.")
    known_tflops, known_gb = sheet or (0, 0)
    return Cluster(name, count, per_node, (memory_gb or known_gb) * 1e9, (tflops or known_tflops) * 1e12)


def plan(config: RunConfig, cluster: Cluster, mfu: float) -> dict[str, Any]:
    with conflicts_as_user_error():
        config.check_ranks(cluster.count, cluster.per_node)
    config = config.model_copy(update={"model": config.model.model_copy(update={"vocab_size": _vocab_size(config)})})
    precision = ("amp_bf16" if cluster.gpu else "fp32") if config.precision == "auto" else config.precision
    compile = cluster.gpu and not config.deterministic if config.compile == "auto" else config.compile
    sizing, tokens_per_step = MemoryEstimator(config, cluster.gpu, DTYPES[precision], compile), _tokens_per_step(config)
    net, steps = sizing.net, config.build_schedule(tokens_per_step, _steps_per_epoch(config)).total_steps
    flops = net.flops_per_token() * steps * tokens_per_step
    seconds = flops / (mfu * cluster.flops * cluster.count)

    replicas, shards = config.parallelism.degrees(cluster.count, cluster.per_node)
    check_tensor_parallel(net, config.parallelism.tensor_degree, shards)
    rows, wanted = config.global_train_batch_size // (replicas * shards), config.device_train_microbatch_size
    if wanted == "auto":
        wanted = sizing.microbatch(config.parallelism, replicas, shards, cluster.memory) or 1
    microbatch = min(wanted or rows, rows)
    memory = sizing.memory(config.parallelism, replicas, shards, microbatch)
    return {
        "parameters": net.parameter_count(),
        "active_parameters": net.active_parameter_count(),
        "flops_per_token": net.flops_per_token(),
        "flops": float(flops),
        "steps": steps,
        "tokens": steps * tokens_per_step,
        "checkpoint_gb": sizing.checkpoint_bytes / 1e9,
        "devices": {
            "name": cluster.name,
            "count": cluster.count,
            "memory_gb": cluster.memory / 1e9,
            "tflops": cluster.flops / 1e12,
        },
        "precision": precision,
        "microbatch": microbatch,
        "memory_gb": {part: size / 1e9 for part, size in (memory._asdict() | {"total": memory.total}).items()},
        "fits": memory.total <= USABLE * cluster.memory,
        "mfu": mfu,
        "hours": seconds / 3600,
        "time": str(datetime.timedelta(seconds=round(seconds))),
        "suggestion": _suggest(sizing, cluster),
    }


def _tokens_per_step(config: RunConfig) -> int:
    return config.global_train_batch_size * config.max_seq_len


def _vocab_size(config: RunConfig) -> int:
    data = config.data
    if config.model.vocab_size:
        return config.model.vocab_size
    for source in () if data.tokenizer else data.named_sources.values():
        if (found := open_dataset(source.path)) and (tokenizer := found[0].tokenizer()):
            return tokenizer.vocab_size
    names = [data.tokenizer, *((source.prepare or data.prepare).tokenizer for source in data.named_sources.values())]
    if not (name := next(filter(None, names), None)):
        raise UserError("The vocabulary's size follows from data that is not here. Add model.vocab_size=N.")
    size = name.removeprefix("train:")
    return int(size) if name.startswith("train:") and size.isdecimal() else load_tokenizer(name).vocab_size


def _steps_per_epoch(config: RunConfig) -> float:
    if not config.max_duration.endswith("ep"):
        return 1.0
    found = [open_dataset(source.path) for source in config.data.named_sources.values()]
    tokens = [(splits[0].description or {}).get("tokens") if splits else None for splits in found]
    if None in tokens:
        raise UserError("An epoch's length follows from prepared data. Give max_duration in tokens, as in 2e9tok.")
    return sum(filter(None, tokens)) / _tokens_per_step(config)


def _layouts(config: RunConfig, cluster: Cluster) -> Iterator[dict[str, Any]]:
    """Roughly from the least communication and recomputation to the most."""
    strategies = ["ddp", *["hybrid"] * (cluster.count > cluster.per_node), *["fsdp"] * (cluster.count > 1)]
    experts = [n for n in range(cluster.per_node, 0, -1) if config.model.moe and config.model.moe.num_experts % n == 0]
    for offload, tensor, recompute, strategy in itertools.product(
        (False, True), (1, 2, 4, 8), ("none", "selective", "full"), [*strategies, "fsdp"]
    ):
        spread = experts[0] if experts and strategy != "ddp" else 1
        yield {
            "strategy": strategy,
            "tensor_degree": tensor,
            "expert_degree": spread,
            "recompute": recompute,
            "cpu_offload": offload and cluster.gpu,
        }


def _suggest(sizing: MemoryEstimator, cluster: Cluster) -> dict[str, Any] | None:
    """The first layout that fits, as overrides. None if nothing does."""
    config = sizing.config
    for settings in _layouts(config, cluster):
        with contextlib.suppress(ValueError, Conflicts, UserError):  # a layout that a run would refuse
            parallel = ParallelConfig(**settings)
            candidate = RunConfig.model_validate(
                config.model_dump() | {"parallelism": settings, "compile": sizing.compile}
            )
            candidate.check_ranks(cluster.count, cluster.per_node)
            replicas, shards = parallel.degrees(cluster.count, cluster.per_node)
            check_tensor_parallel(sizing.net, parallel.tensor_degree, shards)
            if rows := sizing.microbatch(parallel, replicas, shards, cluster.memory):
                chosen = parallel.model_dump(exclude_defaults=True) | {"strategy": parallel.strategy}
                section = ", ".join(f"{key}: {str(value).lower()}" for key, value in chosen.items())
                return {
                    "overrides": f"'parallelism={{{section}}}' device_train_microbatch_size={rows}",
                    "memory_gb": sizing.memory(parallel, replicas, shards, rows).total / 1e9,
                }
    return None
