"""`dalsegno plan`: a run's sizes, memory and time, with no device and no data."""

import datetime
from typing import Any

from dalsegno.config.errors import conflicts_as_user_error
from dalsegno.config.run import RunConfig
from dalsegno.planning.cluster import Cluster
from dalsegno.planning.machine import DTYPES, resolve_compile, resolve_precision
from dalsegno.planning.sizing import MemoryEstimator, fits
from dalsegno.planning.suggestion import suggest_parallelism
from llm.config.data import DataConfig
from llm.data.dataset import open_dataset
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from llm.model.build import check_sublayers
from llm.model.causality import check_causality
from llm.parallel.tensor import check_tensor_parallel
from llm.schedule import StepSize


def plan(config: RunConfig, cluster: Cluster, mfu: float) -> dict[str, Any]:
    """What `dalsegno plan` prints. The time assumes this model FLOPs utilisation."""
    with conflicts_as_user_error():
        config.check_ranks(cluster.count, cluster.per_node)
    if not config.model.vocab_size:
        model = config.model.model_copy(update={"vocab_size": _vocab_size(config.data)})
        config = config.model_copy(update={"model": model})
    precision = resolve_precision(config.precision, cluster.gpu)
    compile = resolve_compile(config.compile, cluster.gpu, config.deterministic)
    estimator = MemoryEstimator(config, cluster.gpu, DTYPES[precision], compile)
    net = estimator.net
    check_sublayers(config.model, net.head_spec.causal, config.data.document_masking)
    check_causality(config.model, config.max_seq_len, net.head_spec)

    tokens_per_step = config.global_train_batch_size * config.max_seq_len
    steps_per_epoch = 1.0  # matters only to a duration in epochs
    if config.max_duration.endswith("ep"):
        steps_per_epoch = _tokens_per_epoch(config.data) / tokens_per_step
    steps = config.build_schedule(
        [StepSize(tokens_per_step, steps_per_epoch)] * len(config.resolved_stages)
    ).total_steps
    flops = net.flops_per_token() * steps * tokens_per_step
    seconds = flops / (mfu * cluster.flops * cluster.count)

    parallel = config.parallelism
    dp_replicate, dp_shard = parallel.degrees(cluster.count, cluster.per_node)
    check_tensor_parallel(net, parallel.tensor_degree, dp_shard)
    local_batch_size = config.global_train_batch_size // (dp_replicate * dp_shard)
    if config.device_train_microbatch_size == "auto":
        microbatch_size = estimator.microbatch(parallel, dp_replicate, dp_shard, cluster.memory) or 1
    else:
        microbatch_size = min(config.device_train_microbatch_size or local_batch_size, local_batch_size)
    memory = estimator.memory(parallel, dp_replicate, dp_shard, microbatch_size)
    memory_bytes = memory._asdict() | {"total": memory.total}

    return {
        "parameters": net.parameter_count(),
        "active_parameters": net.active_parameter_count(),
        "flops_per_token": net.flops_per_token(),
        "flops": float(flops),
        "steps": steps,
        "tokens": steps * tokens_per_step,
        "checkpoint_gb": estimator.checkpoint_bytes / 1e9,
        "devices": {
            "name": cluster.name,
            "count": cluster.count,
            "memory_gb": cluster.memory / 1e9,
            "tflops": cluster.flops / 1e12,
        },
        "precision": precision,
        "microbatch": microbatch_size,
        "memory_gb": {part: size / 1e9 for part, size in memory_bytes.items()},
        "fits": fits(memory, cluster.memory),
        "mfu": mfu,
        "hours": seconds / 3600,
        "time": str(datetime.timedelta(seconds=round(seconds))),
        "suggestion": suggest_parallelism(config, estimator, cluster),
    }


def _vocab_size(data: DataConfig) -> int:
    """The vocabulary size of `data.tokenizer`, else of prepared data, else of the tokenizer that would prepare it."""
    if data.tokenizer:
        return _vocab_size_of_tokenizer(data.tokenizer)
    sources = data.named_sources.values()
    for source in sources:
        splits = open_dataset(source.path)
        tokenizer = splits[0].tokenizer() if splits else None
        if tokenizer:
            return tokenizer.vocab_size
    for source in sources:
        prepare = source.prepare or data.prepare
        if prepare.tokenizer:
            return _vocab_size_of_tokenizer(prepare.tokenizer)
    raise UserError("The vocabulary's size follows from data that is not here. Add model.vocab_size=N.")


def _vocab_size_of_tokenizer(name: str) -> int:
    """`train:N` names a tokenizer of N tokens that is not trained yet. Any other is loaded."""
    size = name.removeprefix("train:")
    if name.startswith("train:") and size.isdecimal():
        return int(size)
    return load_tokenizer(name).vocab_size


def _tokens_per_epoch(data: DataConfig) -> int:
    total = 0
    for source in data.named_sources.values():
        splits = open_dataset(source.path)
        description = splits[0].description if splits else None
        if not description or description.get("tokens") is None:
            raise UserError("An epoch's length follows from prepared data. Give max_duration in tokens, as in 2e9tok.")
        total += description["tokens"]
    return total
