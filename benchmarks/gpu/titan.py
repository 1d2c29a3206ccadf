"""A peer: torchtitan 0.2's own Trainer, compiled, with fused AdamW and without activation checkpointing."""

import dataclasses
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.gpu.peer import Peer
from benchmarks.gpu.steps import TOTAL_STEPS
from llm.config.model import ModelConfig

NAME = "benchmark"  # of the train spec and of its one model flavor


def nearest_model(model: ModelConfig) -> ModelConfig:
    """The model itself, or for a GPT, which torchtitan lacks, a Llama of its width and depth and about its FLOPs."""
    if model.activation == "swiglu":
        return model
    hidden_size = -(-2 * model.ffn_size // (3 * 256)) * 256
    llama = {"activation": "swiglu", "norm": "rmsnorm", "positions": "rope", "bias": False, "tie_embeddings": False}
    return model.model_copy(update=llama | {"ffn_hidden_size": hidden_size})


def train_spec(peer: Peer, model: ModelConfig) -> Any:
    """torchtitan's Llama 3, or its Qwen3 for experts, at the model's sizes and with no tokenizer or data loader."""
    sizes = {
        "dim": model.d_model,
        "n_layers": model.n_layers,
        "n_heads": model.n_heads,
        "n_kv_heads": model.kv_heads,
        "vocab_size": peer.padded_vocab_size,
    }
    if model.moe:
        from torchtitan.models import qwen3
        from torchtitan.models.moe import MoEArgs

        spec = qwen3.get_train_spec()
        experts = MoEArgs(
            num_experts=model.moe.num_experts,
            num_shared_experts=0,
            top_k=model.moe.top_k,
            score_func="softmax",
            route_norm=True,
            score_before_experts=False,
            use_grouped_mm=peer.gpu,  # its permutation is a Triton kernel
            load_balance_coeff=None,
        )
        arguments = qwen3.Qwen3ModelArgs(
            **sizes, head_dim=model.head_size, moe_enabled=True, moe_inter_dim=model.expert_size, moe_args=experts
        )
    else:
        from torchtitan.models import llama3

        spec = llama3.get_train_spec()
        # It derives the hidden size from the width, and rounds it up to `multiple_of`.
        arguments = llama3.TransformerModelArgs(**sizes, ffn_dim_multiplier=0.1, multiple_of=model.ffn_size)
    return dataclasses.replace(
        spec, model_args={NAME: arguments}, build_tokenizer_fn=None, build_dataloader_fn=None, state_dict_adapter=None
    )


def job_config(peer: Peer) -> Any:
    from torchtitan.config import JobConfig

    job = JobConfig()
    job.job.dump_folder = str(peer.path.parent / "torchtitan")
    job.model.name = job.model.flavor = NAME
    job.training.seq_len = peer.config.max_seq_len
    job.training.global_batch_size = peer.batch_size
    job.training.local_batch_size = peer.microbatch_size
    job.training.steps = TOTAL_STEPS
    job.training.mixed_precision_param = "bfloat16" if peer.gpu else "float32"
    job.optimizer.implementation = "fused"
    job.optimizer.lr = 1e-4
    job.lr_scheduler.warmup_steps = 1
    job.activation_checkpoint.mode = "none"
    job.compile.enable = peer.compile
    job.metrics.log_freq = 10
    if peer.config.float8:
        job.model.converters = ["quantize.linear.float8"]
        job.quantize.linear.float8.filter_fqns = ["output"]
        job.quantize.linear.float8.emulate = not peer.gpu
        if peer.config.float8 != "tensorwise":  # its default, and the only recipe that it can emulate
            job.quantize.linear.float8.recipe_name = peer.config.float8
    return job


def import_trainer(gpu: bool) -> Any:
    """torchtitan assumes a GPU. For the toy run, this replaces its device, its memory monitor and one kernel."""
    if not gpu:
        mock.patch("torch._utils._get_available_device_type", return_value="cpu").start()
        histc = torch.histc  # its router counts integers, and a CPU's kernel takes only floats
        mock.patch("torch.histc", lambda values, **bins: histc(values.float(), **bins).to(values.dtype)).start()
    from torchtitan.components import metrics
    from torchtitan.train import Trainer

    if not gpu:
        monitor = SimpleNamespace(
            device_name="CPU",
            get_peak_stats=lambda: metrics.DeviceMemStats(0, 0, 0, 0, 0, 0),
            reset_peak_stats=lambda: None,
        )
        metrics.build_device_memory_monitor = lambda: monitor
    return Trainer


def microbatches(peer: Peer) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    while True:
        inputs, targets = peer.random_tokens(torch.device("cpu"))
        yield {"input": inputs}, targets


def main() -> None:
    peer = Peer()
    if set(peer.config.model.mixers) != {"attention"}:
        peer.give_up("torchtitan has no spectral model.")
    if peer.config.float8 and peer.compile and not peer.gpu:
        peer.give_up("torchtitan cannot compile emulated float8.")
    model = nearest_model(peer.config.model)
    try:
        trainer_class = import_trainer(peer.gpu)
        import torchtitan
        from torchtitan.protocols.train_spec import register_train_spec

        register_train_spec(NAME, train_spec(peer, model))
        job = job_config(peer)
    except ImportError as error:
        peer.give_up(f"torchtitan does not import here: {error}")

    os.environ["LOCAL_RANK"] = "0"
    dist.init_process_group("nccl" if peer.gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    trainer = trainer_class(job)
    settings = f"torchtitan {torchtitan.__version__}, fused AdamW"
    if model is not peer.config.model:
        settings += f", a Llama with a feed-forward size of {model.ffn_size} in place of the GPT"
    stopwatch = peer.stopwatch(trainer.model_parts[0], model, settings)

    # The steps of `Trainer.train`, less the checkpoints, validation and profiling that are off.
    data = microbatches(peer)
    with mock.patch.object(trainer.metrics_processor, "log") as log:
        for step in range(1, TOTAL_STEPS + 1):
            trainer.step = step
            trainer.gc_handler.run(step)
            trainer.train_step(data)
            stopwatch.step_done(step, lambda: log.call_args.args[1])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
