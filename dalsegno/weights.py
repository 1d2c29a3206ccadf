"""Fill a network, whole or sharded, from any stored model."""

from collections.abc import Iterable, Iterator

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from llm.checkpoint.state import model_tensors, read_weights, stored_shapes
from llm.checkpoint.stored import CheckpointModel, FolderModel, StoredModel
from llm.errors import Corrupt, UserError
from llm.hf.folder import HuggingFaceModel
from llm.hf.names import import_tensors
from llm.model.transformer import Transformer
from llm.parallel.local import assign

_BY_ID = ("embedding.weight", "output.weight", "output_bias.bias")


def load_weights(net: Transformer, stored: StoredModel) -> None:
    """The network may differ from the stored one as a warm start does: in positions, KV heads and padding."""
    unfilled = {name.removeprefix("model/"): tensor for name, tensor in model_tensors(net).items()}
    whole: Iterable[tuple[str, Tensor]]
    if isinstance(stored, CheckpointModel):
        # Where the shapes agree, each rank reads its own part and no more.
        shapes = stored_shapes(stored.checkpoint)
        alike = [name for name, tensor in unfilled.items() if shapes.get(name) == list(tensor.shape)]
        others = {name: torch.empty(shape) for name, shape in shapes.items() if name not in alike}
        read_weights(stored.checkpoint, {name: unfilled.pop(name) for name in alike} | others, stored.average)
        whole = others.items()
    else:
        assert isinstance(stored, FolderModel)
        whole = _tensors_of(stored)
    for name, value in whole:
        if name == "positions.weight" and net.positions is None:
            continue
        if name not in unfilled:
            raise UserError(f"{stored.name} has {name}, and this model has no place for it. Is the objective the same?")
        target = unfilled.pop(name)
        assign(target, value if value.shape == target.shape else _fitted(name, value, target, net, stored))
    if unfilled:
        raise UserError(f"This model has {next(iter(unfilled))}, and {stored.name} has not. Is the objective the same?")


def _tensors_of(stored: FolderModel) -> Iterator[tuple[str, Tensor]]:
    def read() -> Iterator[tuple[str, Tensor]]:
        for file in stored.weight_files:
            try:
                with stored.fetch(file) as path, safetensors.safe_open(path, "pt") as opened:
                    names = opened.keys()
                    yield from ((name, opened.get_tensor(name)) for name in names)
            except safetensors.SafetensorError:
                raise Corrupt(f"{file} of {stored.name} is cut short, or is not a safetensors file.") from None

    if isinstance(stored, HuggingFaceModel):
        described = stored.description
        return import_tensors(stored.family, described.model, described.max_seq_len, read(), stored.name)
    return read()


def _fitted(name: str, value: Tensor, target: Tensor, net: Transformer, stored: StoredModel) -> Tensor:
    rows, fitted = target.shape[0], value
    if name in _BY_ID and len(value) >= net.vocab_size:
        fitted = F.pad(value, (0, 0) * (value.ndim - 1) + (0, rows - len(value)))
    elif name == "positions.weight":
        fitted = value[:rows]
    elif name.rpartition(".")[0].endswith((".mixer.k", ".mixer.v")) and len(value) % rows == 0:
        # Neighbouring heads are pooled by their mean (Ainslie et al., arXiv 2305.13245).
        fitted = value.float().unflatten(0, (net.config.kv_heads, -1, net.config.head_size)).mean(1).flatten(0, 1)
    if fitted.shape != target.shape:
        raise UserError(f"{name} has the shape {list(target.shape)} here, and {list(value.shape)} in {stored.name}.")
    return fitted
