"""Composer's Trainer, assembled for a model that already has its starting values."""

import datetime
from collections.abc import Sequence
from typing import Any

import torch
from composer import Algorithm, Callback, DataSpec, Evaluator, Event, State, Timestamp, Trainer
from composer.devices import DeviceCPU, DeviceGPU
from composer.loggers import LoggerDestination

from callbacks.deferred_gradient_sync import DeferredGradientSync
from callbacks.garbage_collection import GarbageCollection
from callbacks.gradients import Gradients
from callbacks.load_balancing import LoadBalancing
from callbacks.loss_scaler import LossScaler
from callbacks.nan_guard import NanGuard
from callbacks.stability_monitor import StabilityMonitor
from callbacks.step_seed import StepSeed
from callbacks.step_timer import StepTimer
from callbacks.throughput_monitor import ThroughputMonitor
from callbacks.validation_metrics import ValidationMetrics
from callbacks.weight_averaging import AverageEvalLoader, WeightAveraging
from dalsegno.training.setup import Setup
from llm.batch import Batch, split_batch
from llm.compat import composer as composer_compat
from llm.compat.torch import keep_compile_cache, skip_ddp_timings
from llm.optim.averages import EvalWeights
from llm.optim.schedules import lr_multiplier
from llm.parallel.mesh import ParallelDims
from llm.training.composer_model import LanguageModel
from llm.training.step import StepStatus


class FixedBuckets(Algorithm):
    """Keeps DDP from regrouping its gradient buckets after the first step.

    The grouping decides the order of sums over three or more ranks, so the first step after a resume would
    round differently. Asking for unused parameters is the one public way to switch regrouping off.
    """

    @property
    def find_unused_parameters(self) -> bool:
        return True

    def match(self, event: Event, state: State) -> bool:
        return False

    def apply(self, event: Event, state: State, logger: Any) -> None:
        raise AssertionError("it matches no event")


class PlacedGPU(DeviceGPU):
    """Composer's GPU device, except that it leaves weights and optimizer state in place, so that offloading holds."""

    def tensor_to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """Through pinned memory, because the driver may wait for the device before it copies from pageable memory."""
        return super().tensor_to_device(tensor.pin_memory() if tensor.is_cpu else tensor)

    def module_to_device(self, module: Any) -> Any:
        return module if isinstance(module, LanguageModel) else super().module_to_device(module)

    def optimizer_to_device(self, optimizer: Any) -> Any:
        return optimizer


class PlacedCPU(DeviceCPU):
    """Composer's walk over the optimizer's state fails on an entry that is not a parameter's dict."""

    def optimizer_to_device(self, optimizer: Any) -> Any:
        return optimizer


def core_callbacks(setup: Setup, model: LanguageModel, weights: EvalWeights, status: StepStatus) -> list[Callback]:
    """In the order in which they must run."""
    config, parallel_dims, chosen = setup.config, setup.parallel_dims, setup.config.callbacks
    byte_lengths = torch.zeros(model.net.vocab_size, dtype=torch.int64)
    byte_lengths[: setup.data.tokenizer.vocab_size] = torch.from_numpy(setup.data.tokenizer.byte_lengths())
    callbacks = [
        StepSeed(config.seed, parallel_dims.ranks.rank),
        DeferredGradientSync(model.net) if config.parallelism.defer_gradient_sync else None,
        StabilityMonitor(model.net, chosen.stability.batch_interval, status, parallel_dims.ranks)
        if chosen.stability
        else None,
        LoadBalancing(model.net, chosen.load_balancing, status, config.parallelism.tensor_degree)
        if config.model.moe
        else None,
        Gradients(status, config.optimizer.clip_norm),
        LossScaler(status) if setup.machine.precision == "amp_fp16" else None,
        NanGuard(chosen.nan_guard, status) if chosen.nan_guard else None,
        ValidationMetrics(status, parallel_dims, byte_lengths.to(parallel_dims.device)),
        WeightAveraging(weights, model, status, parallel_dims.ranks),
        GarbageCollection(chosen.garbage_collection.batch_interval) if chosen.garbage_collection else None,
        StepTimer(model.net, weights.optimizer, parallel_dims, status),
        ThroughputMonitor(
            status,
            model.net.flops_per_token(),
            setup.peak_flops,
            setup.data.train.sequences_per_epoch,
            parallel_dims.device,
        ),
    ]
    return [callback for callback in callbacks if callback is not None]


def validation_is_due(setup: Setup, step: int) -> bool:
    interval = setup.config.eval_interval
    if step == 0 or not setup.data.validation:
        return setup.config.eval_first and bool(setup.data.validation)
    return interval is not None and (
        step % setup.schedule.to_steps(interval) == 0 or step == setup.schedule.total_steps
    )


def assemble(
    setup: Setup,
    model: LanguageModel,
    weights: EvalWeights,
    callbacks: Sequence[Callback],
    loggers: Sequence[LoggerDestination],
    algorithms: Sequence[Algorithm],
    step: int,
) -> Trainer:
    config, parallel_dims, total, optimizer = (
        setup.config,
        setup.parallel_dims,
        setup.schedule.total_steps,
        weights.optimizer,
    )
    warmup, decay = config.phases(setup.schedule)
    # A torch scheduler, since Composer's own kind reads the step count before it has advanced.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: lr_multiplier(config.scheduler, step + done, total=total, warmup=warmup, decay=decay)
    )

    def add_totals(batch: Batch) -> Batch:
        totals = parallel_dims.dp_sum(list(batch["counts"].values()))
        return batch | {"totals": {name: int(value) for name, value in zip(batch["counts"], totals, strict=True)}}

    def is_due(state: State, event: Event) -> bool:
        return event == Event.BATCH_END and validation_is_due(setup, int(state.timestamp.batch))

    sets: dict[str, Any] = dict(setup.data.validation)
    for key, average in weights.averages.items():
        sets |= {
            f"average/{key}/{name}": AverageEvalLoader(own, average) for name, own in setup.data.validation.items()
        }
    evaluators = [
        Evaluator(
            label=name,
            dataloader=_spec(loader, parallel_dims),
            eval_interval=is_due,
            device_eval_microbatch_size=setup.microbatch,
        )
        for name, loader in sets.items()
    ]
    gpu = parallel_dims.device.type == "cuda"
    trainer = Trainer(
        run_name=config.run_name,
        seed=config.seed % 2**31,
        model=model,
        optimizers=optimizer,
        schedulers=scheduler,
        step_schedulers_every_batch=True,
        train_dataloader=_spec(setup.data.train, parallel_dims, batch_transforms=add_totals),
        spin_dataloaders=False,
        eval_dataloader=evaluators or None,
        max_duration=f"{total}ba",
        device_train_microbatch_size=setup.microbatch,
        device=PlacedGPU() if gpu else PlacedCPU(),
        # Composer refuses 16 bits on a CPU, and its float16 scaler knows nothing of shards or of the NaN guard.
        precision="amp_bf16" if gpu and setup.machine.precision == "amp_bf16" else "fp32",
        algorithms=[
            *algorithms,
            *[FixedBuckets()] * (not parallel_dims.fsdp_enabled and parallel_dims.ranks.world_size > 2),
        ],
        ddp_sync_strategy="single_auto_sync",
        callbacks=[callback for callback in callbacks if not isinstance(callback, LoggerDestination)],
        loggers=[*loggers, *(callback for callback in callbacks if isinstance(callback, LoggerDestination))],
        progress_bar=False,
    )
    keep_compile_cache()  # only now: the Trainer imports torchao, through transformers
    composer_compat.remove_composer_waits(trainer, parallel_dims.ranks)
    skip_ddp_timings(trainer.state.model)
    return trainer


def _spec(loader: Any, parallel_dims: ParallelDims, **options: Any) -> DataSpec:
    """Composer adds up whole batches over all ranks, and weights microbatches on each."""
    counts = parallel_dims.is_tp_rank_zero
    return DataSpec(
        loader,
        split_batch=split_batch,
        get_num_samples_in_batch=lambda batch: len(batch["input_ids"]) * (counts or "last_part" in batch),
        get_num_tokens_in_batch=lambda batch: batch["counts"]["tokens"] * counts,
        **options,
    )


def timestamp_to_json(timestamp: Timestamp) -> dict[str, float]:
    counts = {name: int(getattr(timestamp, name)) for name in ("batch", "sample", "token")}
    return counts | {"seconds": timestamp.total_wct.total_seconds()}


def timestamp_from_json(stored: dict[str, Any], setup: Setup) -> Timestamp:
    loader = setup.data.train
    rows = loader.position % loader.sequences_per_epoch
    return Timestamp(
        **{name: stored[name] for name in ("batch", "sample", "token")},
        epoch=loader.epoch,
        batch_in_epoch=rows // setup.config.global_train_batch_size,
        sample_in_epoch=rows,
        total_wct=datetime.timedelta(seconds=stored["seconds"]),
    )
