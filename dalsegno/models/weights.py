"""Load weights into a model, sharded or not, from a checkpoint, an export or a Hugging Face model."""

from collections.abc import Iterable, Iterator

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from llm.checkpoint.state import model_tensors, read_weights, stored_shapes
from llm.checkpoint.stored import CheckpointModel, FolderModel, StoredModel
from llm.errors import Corrupt, UserError
from llm.hf.folder import HuggingFaceModel
from llm.hf.tensors import import_tensors
from llm.model.transformer import Transformer
from llm.parallel.shards import copy_from_full

_INDEXED_BY_TOKEN_ID = ("embedding.weight", "output.weight", "output_bias.bias")


def load_weights(net: Transformer, stored: StoredModel) -> None:
    """Fill every parameter and buffer of `net`. A missing or unexpected tensor is an error.

    For a warm start, `net` may differ from the stored model in its positions, KV heads and vocabulary padding.
    """
    unloaded = {name.removeprefix("model/"): tensor for name, tensor in model_tensors(net).items()}
    full_tensors: Iterable[tuple[str, Tensor]]
    if isinstance(stored, CheckpointModel):
        full_tensors = _read_checkpoint(stored, unloaded).items()
    else:
        assert isinstance(stored, FolderModel)
        full_tensors = _read_folder(stored)

    for name, tensor in full_tensors:
        if name == "positions.weight" and net.positions is None:
            continue  # a warm start that replaces learned positions with RoPE
        if name not in unloaded:
            raise UserError(f"{stored.name} has {name}, and this model does not. Is the objective the same?")
        target = unloaded.pop(name)
        resized = tensor if tensor.shape == target.shape else _resize(name, tensor, target.shape[0], net)
        if resized.shape != target.shape:
            raise UserError(
                f"{name} has the shape {list(target.shape)} here, and {list(tensor.shape)} in {stored.name}."
            )
        copy_from_full(target, resized)

    if unloaded:
        missing = next(iter(unloaded))
        raise UserError(f"This model has {missing}, and {stored.name} does not. Is the objective the same?")


def _read_checkpoint(stored: CheckpointModel, unloaded: dict[str, Tensor]) -> dict[str, Tensor]:
    """Read in place each tensor whose shape matches, and remove it from `unloaded`. Return the others in full.

    In place, each rank reads only its own shard.
    """
    shapes = stored_shapes(stored.checkpoint)
    in_place = {}
    for name in list(unloaded):
        if shapes.get(name) == list(unloaded[name].shape):
            in_place[name] = unloaded.pop(name)
    full_tensors = {name: torch.empty(shape) for name, shape in shapes.items() if name not in in_place}
    read_weights(stored.checkpoint, in_place | full_tensors, stored.average)
    return full_tensors


def _read_folder(stored: FolderModel) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of an export or a Hugging Face model one at a time, under our names."""
    tensors = _read_safetensors(stored)
    if isinstance(stored, HuggingFaceModel):
        description = stored.description
        return import_tensors(stored.family, description.model, description.max_seq_len, tensors, stored.name)
    return tensors


def _read_safetensors(stored: FolderModel) -> Iterator[tuple[str, Tensor]]:
    for file in stored.weight_files:
        try:
            with stored.fetch(file) as path, safetensors.safe_open(path, "pt") as reader:
                names = reader.keys()
                for name in names:
                    yield name, reader.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise Corrupt(f"{file} of {stored.name} is truncated, or is not a safetensors file ({error}).") from None


def _resize(name: str, tensor: Tensor, num_rows: int, net: Transformer) -> Tensor:
    """Change the first dimension of a stored tensor where a warm start allows that. Any other is returned as it is."""
    if name in _INDEXED_BY_TOKEN_ID and len(tensor) >= net.vocab_size:
        # Add or remove vocabulary padding. F.pad takes the last dimension first, and crops by a negative amount.
        other_dimensions = (0, 0) * (tensor.ndim - 1)
        return F.pad(tensor, (*other_dimensions, 0, num_rows - len(tensor)))

    if name == "positions.weight":
        return tensor[:num_rows]

    module = name.rpartition(".")[0]
    if module.endswith((".mixer.k", ".mixer.v")) and len(tensor) % num_rows == 0:
        # Mean-pool neighbouring KV heads (Ainslie et al., arXiv 2305.13245).
        grouped_heads = tensor.float().unflatten(0, (net.config.kv_heads, -1, net.config.head_size))
        return grouped_heads.mean(1).flatten(0, 1)
    return tensor
