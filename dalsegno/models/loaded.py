"""`load_model`, which loads a trained model into one process."""

from dataclasses import dataclass

import torch

from dalsegno.models.weights import load_weights
from dalsegno.planning.machine import pick_device
from llm.checkpoint.description import ModelDescription
from llm.checkpoint.stored import StoredModel
from llm.eval.text_generator import TextGenerator
from llm.locate import read_stored_model
from llm.model.transformer import Transformer
from llm.objectives.build import build_scoring_objective


@dataclass(frozen=True)
class LoadedModel(TextGenerator):
    """A trained model in eval mode, with its tokenizer and config. `net`, `tokenizer` and `generate` are public."""

    description: ModelDescription
    origin: str  # where the weights came from, such as "step 600 of runs/mine"


def load_model(location: str, device: str = "auto", average: str | None = None) -> LoadedModel:
    """Load a run folder's newest intact checkpoint, a `step-N` folder, an export, a Hugging Face folder or `hf:NAME`.

    `device` is auto, cpu or gpu. `average` names one of a checkpoint's weight averages, to load instead of its weights.
    """

    def load(stored: StoredModel) -> LoadedModel:
        description = stored.description
        tokenizer = stored.tokenizer()
        objective = build_scoring_objective(description.objective, description.model)
        with torch.device("meta"):
            net = Transformer(description.model, description.max_seq_len, objective.head_spec)
        net.to_empty(device=pick_device(device))
        load_weights(net, stored)
        return LoadedModel(net.eval(), description.objective, tokenizer, description, stored.name)

    return read_stored_model(str(location), load, average)
