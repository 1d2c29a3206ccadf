"""A trained model, loaded into one process."""

from dataclasses import dataclass

import torch

from dalsegno.machine import pick_device
from dalsegno.stored import with_model
from dalsegno.weights import load_weights
from llm.checkpoint.description import ModelDescription
from llm.checkpoint.stored import StoredModel
from llm.eval.writer import Writer
from llm.model.transformer import Transformer
from llm.objectives.build import build_objective


@dataclass(frozen=True)
class Model(Writer):
    description: ModelDescription
    origin: str  # which weights these are, in words


def load_model(location: str, device: str = "auto", average: str | None = None) -> Model:
    """A run folder's newest intact checkpoint, a `step-N` folder, an export, a Hugging Face folder or `hf:NAME`.

    `device` is auto, cpu or gpu. `average` names one of a checkpoint's averages, in place of its live weights.
    """

    def load(stored: StoredModel) -> Model:
        described, tokenizer = stored.description, stored.tokenizer()
        role = build_objective(described.objective, described.model).role
        with torch.device("meta"):
            net = Transformer(described.model, described.max_seq_len, role)
        load_weights(net.to_empty(device=pick_device(device)), stored)
        return Model(net.eval(), described.objective, tokenizer, described, stored.name)

    return with_model(str(location), load, average)
