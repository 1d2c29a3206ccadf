"""A trained model, loaded into one process."""

import torch

from dalsegno.config import RunConfig
from dalsegno.machine import pick_device
from llm.checkpoint.reader import Checkpoint, checkpoints_at, newest_intact
from llm.checkpoint.state import load_weights
from llm.eval.writer import Writer
from llm.model.transformer import Transformer
from llm.objectives.build import build_objective


def load_model(location: str, device: str = "auto", average: str | None = None) -> Writer:
    """The newest intact checkpoint of a run folder, or the one in a `step-N` folder."""

    def load(checkpoint: Checkpoint) -> Writer:
        config = RunConfig.model_validate(checkpoint.state["config"])
        with torch.device("meta"):
            net = Transformer(config.model, config.max_seq_len, build_objective(config.objective, config.model).role)
        load_weights(net.to_empty(device=pick_device(device)), checkpoint, average)
        return Writer(net.eval(), config.objective, checkpoint.tokenizer())

    return newest_intact(checkpoints_at(location), load)[1]
