"""Trains an MPT through llm-foundry's own entry point. It runs in llm-foundry's environment."""

from typing import Any

from composer import Callback, Logger, State
from llmfoundry import registry
from llmfoundry.command_utils import train
from omegaconf import OmegaConf

from benchmarks.workers.step_channel import StepChannel


def model_config(shape: dict[str, int], moe: dict[str, int] | None) -> dict[str, Any]:
    """Return llm-foundry's `model` section. `moe` has the keys of our `model.moe`."""
    model: dict[str, Any] = {
        "name": "mpt_causal_lm",
        "init_device": "cpu",
        "d_model": shape["width"],
        "n_layers": shape["layers"],
        "n_heads": shape["heads"],
        "expansion_ratio": 4,
        "max_seq_len": shape["length"],
        "vocab_size": shape["vocab"],
        "no_bias": True,
        "use_train_metrics": False,
        "loss_fn": "torch_crossentropy",
        "attn_config": {"attn_impl": "torch"},
    }
    if moe:
        model["ffn_config"] = {
            "ffn_type": "torch_dmoe",
            "mlp_type": "glu",
            "ffn_act_fn": {"name": "silu"},
            "ffn_hidden_size": moe["hidden_size"],
            "moe_num_experts": moe["num_experts"],
            "moe_top_k": moe["top_k"],
            "moe_normalize_expert_weights": 1,
            "moe_jitter_eps": None,
            "uniform_expert_assignment": False,
        }
    return model


def train_config(settings: dict[str, Any]) -> dict[str, Any]:
    """Return llm-foundry's whole config for the worker's settings."""
    shape = settings["shape"]
    return {
        "model": model_config(shape, settings.get("moe")),
        "tokenizer": {"name": settings["tokenizer"], "kwargs": {"model_max_length": shape["length"]}},
        "train_loader": {
            "name": "text",
            "dataset": {"local": settings["data"], "max_seq_len": shape["length"], "shuffle": False},
            "drop_last": True,
            "num_workers": 0,
            "prefetch_factor": None,
            "persistent_workers": False,
            "pin_memory": False,
        },
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-4, "weight_decay": 0.0},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
        "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
        "callbacks": {"report_steps": {}},
        "max_seq_len": shape["length"],
        "max_duration": "100000ba",
        "global_train_batch_size": shape["rows"],
        "device_train_microbatch_size": shape["microbatch"],
        "device_eval_batch_size": shape["rows"],
        "precision": "fp32",
        "log_to_console": False,
        "python_log_level": "error",
        "compile_config": {} if settings["compile"] else None,
    }


def main() -> None:
    channel = StepChannel()

    class ReportSteps(Callback):
        """Defined here because llm-foundry constructs it, and cannot pass it the channel."""

        def batch_checkpoint(self, state: State, logger: Logger) -> None:
            channel.step_done()

    registry.callbacks.register("report_steps", func=ReportSteps)
    train(OmegaConf.create(train_config(channel.settings)))


if __name__ == "__main__":
    main()
