"""llm-foundry's own training entry point. It runs in llm-foundry's environment."""

from composer import Callback, Logger, State
from llmfoundry import registry
from llmfoundry.command_utils import train
from omegaconf import OmegaConf

from benchmarks.workers.turns import Turns

turns = Turns()


class Pace(Callback):
    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        turns.step_done()


shape = turns.settings["shape"]
model = {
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
if experts := turns.settings.get("experts"):
    routing = {
        "moe_num_experts": experts["num_experts"],
        "moe_top_k": experts["top_k"],
        "moe_normalize_expert_weights": 1,
    }
    layer = {"ffn_type": "torch_dmoe", "mlp_type": "glu", "ffn_act_fn": {"name": "silu"}, "moe_jitter_eps": None}
    model["ffn_config"] = (
        routing | layer | {"ffn_hidden_size": experts["hidden_size"], "uniform_expert_assignment": False}
    )
dataset = {"local": turns.settings["data"], "max_seq_len": shape["length"], "shuffle": False}
config = {
    "model": model,
    "tokenizer": {"name": turns.settings["tokenizer"], "kwargs": {"model_max_length": shape["length"]}},
    "train_loader": {
        "name": "text",
        "dataset": dataset,
        "drop_last": True,
        "num_workers": 0,
        "prefetch_factor": None,
        "persistent_workers": False,
        "pin_memory": False,
    },
    "optimizer": {"name": "decoupled_adamw", "lr": 1e-4, "weight_decay": 0.0},
    "scheduler": {"name": "constant_with_warmup", "t_warmup": "1ba"},
    "algorithms": {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}},
    "callbacks": {"pace": {}},
    "max_seq_len": shape["length"],
    "max_duration": "100000ba",
    "global_train_batch_size": shape["rows"],
    "device_train_microbatch_size": shape["microbatch"],
    "device_eval_batch_size": shape["rows"],
    "precision": "fp32",
    "log_to_console": False,
    "python_log_level": "error",
    "compile_config": {} if turns.settings["compile"] else None,
}
registry.callbacks.register("pace", func=Pace)
train(OmegaConf.create(config))
