"""Convert a state dict between our layout and a family's, by the family's one table of tensor names."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llm.config.model import ModelConfig
from llm.errors import UserError
from llm.hf.family import Family
from llm.model.transformer import Transformer

# Older Hugging Face files store these buffers, which are constants and not weights.
_CONSTANT_BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
_QUERY_OR_KEY = re.compile(r"\.mixer\.[qk](_norm)?\.")
# transformers 5 can save all experts of a block in two tensors, and then names every family's MoE layer `mlp`.
_FUSED_EXPERTS = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.experts\.(gate_up_proj|down_proj)")
_ROUTER = re.compile(r"model\.layers\.(\d+)\.mlp\.gate\.weight")


class TensorMapping(NamedTuple):
    """Tensors of ours and Hugging Face tensors that are equal once each side is concatenated along dimension 0.

    Usually each side has one. Some families fuse our q, k and v, and we stack all experts of a block in one.
    """

    our_names: tuple[str, ...]
    hf_names: tuple[str, ...]
    transposed: bool  # whether each Hugging Face tensor is the transpose of its part

    def to_hf(self, our_tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = _concatenate(our_tensors).chunk(len(self.hf_names))
        if self.transposed:
            parts = tuple(part.t() for part in parts)
        return dict(zip(self.hf_names, parts, strict=True))

    def from_hf(self, hf_tensors: Sequence[Tensor], our_rows: Sequence[int]) -> dict[str, Tensor]:
        if self.transposed:
            hf_tensors = [tensor.t() for tensor in hf_tensors]
        parts = _concatenate(hf_tensors).split(list(our_rows))
        return dict(zip(self.our_names, parts, strict=True))


def build_on_meta(model: ModelConfig, max_seq_len: int) -> Transformer:
    """Build the model on the meta device, and without vocabulary padding, as transformers has none."""
    with torch.device("meta"):
        return Transformer(model.model_copy(update={"pad_vocab_to": 1}), max_seq_len)


def export_tensors(
    family: Family, model: ModelConfig, max_seq_len: int, state_dict: Mapping[str, Tensor], rope_layout: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield our tensors in the family's layout.

    `model` is what the exported config.json describes, so it may have biases that `state_dict` lacks. They are zero.
    `rope_layout` is that of `state_dict`.
    """
    meta_tensors = build_on_meta(model, max_seq_len).state_dict()
    unmapped = state_dict.keys() - meta_tensors.keys()
    if unmapped:
        raise UserError(f"{family.architecture} has no place for {min(unmapped)}.")

    def tensor_to_export(name: str) -> Tensor:
        shape = meta_tensors[name].shape
        if name not in state_dict and name.endswith(".bias"):
            return torch.zeros(shape)
        tensor = state_dict[name][: shape[0]]  # drops the vocabulary padding
        if model.positions == "rope" and rope_layout != model.rope_layout and _QUERY_OR_KEY.search(name):
            return _to_rope_layout(tensor, model)
        return tensor

    for mapping in _tensor_mappings(family, model, meta_tensors):
        our_tensors = [tensor_to_export(name) for name in mapping.our_names]
        yield from mapping.to_hf(our_tensors).items()


def import_tensors(
    family: Family, model: ModelConfig, max_seq_len: int, hf_tensors: Iterable[tuple[str, Tensor]], model_name: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield Hugging Face tensors in our layout, each as soon as all its parts have been read.

    A tensor that is missing, unexpected or of the wrong shape is an error. `model_name` is for messages.
    """
    meta_tensors = build_on_meta(model, max_seq_len).state_dict()
    expected: dict[str, tuple[TensorMapping, torch.Size]] = {}
    for mapping in _tensor_mappings(family, model, meta_tensors):
        our_tensors = [meta_tensors[name] for name in mapping.our_names]
        for hf_name, tensor in mapping.to_hf(our_tensors).items():
            expected[hf_name] = (mapping, tensor.shape)

    parts: dict[str, Tensor] = {}
    hf_tensors = _canonical_tensors(family, model.tie_embeddings, hf_tensors, model_name)
    for hf_name, tensor in _separate_experts(family, model, hf_tensors, model_name):
        if hf_name not in expected:
            raise UserError(f"{model_name} has {hf_name}, for which its config.json leaves no place.")
        mapping, shape = expected.pop(hf_name)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise UserError(
                f"{model_name} has {hf_name} as {list(tensor.shape)} of {tensor.dtype}, "
                f"and its config.json calls for {list(shape)} of floats."
            )
        parts[hf_name] = tensor
        if all(name in parts for name in mapping.hf_names):
            our_rows = [len(meta_tensors[name]) for name in mapping.our_names]
            yield from mapping.from_hf([parts.pop(name) for name in mapping.hf_names], our_rows).items()

    if expected:
        raise UserError(f"{model_name} lacks {next(iter(expected))}, which its config.json calls for.")


def _canonical_tensors(
    family: Family, tie_embeddings: bool, hf_tensors: Iterable[tuple[str, Tensor]], model_name: str
) -> Iterator[tuple[str, Tensor]]:
    """Even out how files differ: add the base model's prefix, drop constant buffers, and yield a tied weight once."""
    embedding_name = f"{family.tensor_names['embedding']}.weight"
    base_prefix = embedding_name.partition(".")[0] + "."  # "model." or "transformer."
    tied_weight = None
    for name, tensor in hf_tensors:
        if not name.startswith((base_prefix, "lm_head.")):
            name = base_prefix + name

        if tie_embeddings and name in (embedding_name, "lm_head.weight"):
            is_first_copy = tied_weight is None
            if tied_weight is None:
                tied_weight = tensor
            if not torch.equal(tied_weight, tensor):
                raise UserError(f"{model_name} sets tie_word_embeddings, but its lm_head.weight is not its embedding.")
            if is_first_copy:
                yield embedding_name, tensor
        elif not _CONSTANT_BUFFERS.fullmatch(name):
            yield name, tensor


def _separate_experts(
    family: Family, model: ModelConfig, hf_tensors: Iterable[tuple[str, Tensor]], model_name: str
) -> Iterator[tuple[str, Tensor]]:
    """Split fused experts into one matrix for each expert and projection, under the family's usual names."""
    if model.moe is None:
        yield from hf_tensors
        return
    shapes = {
        "gate_up_proj": [model.moe.num_experts, 2 * model.expert_size, model.d_model],
        "down_proj": [model.moe.num_experts, model.d_model, model.expert_size],
    }
    for name, tensor in hf_tensors:
        if router := _ROUTER.fullmatch(name):
            yield f"{family.tensor_names['ffn.router'].format(layer=router[1])}.weight", tensor
        elif fused := _FUSED_EXPERTS.fullmatch(name):
            layer, kind = fused.groups()
            if list(tensor.shape) != shapes[kind]:
                raise UserError(
                    f"{model_name} has {name} as {list(tensor.shape)}, and its config.json calls for {shapes[kind]}."
                )
            projections = ("gate", "up") if kind == "gate_up_proj" else ("down",)
            for projection, matrices in zip(projections, tensor.chunk(len(projections), dim=1), strict=True):
                template = family.tensor_names[f"ffn.experts.{projection}"]
                for expert, matrix in enumerate(matrices):
                    yield f"{template.format(layer=layer, expert=expert)}.weight", matrix
        else:
            yield name, tensor


def _tensor_mappings(family: Family, model: ModelConfig, our_names: Iterable[str]) -> list[TensorMapping]:
    """Map each of our tensors, and group those that the family fuses into one."""
    by_hf_names: dict[tuple[str, ...], TensorMapping] = {}
    for name in our_names:
        mapping = _map_tensor(family, model, name)
        if mapping.hf_names in by_hf_names:
            fused_with = by_hf_names[mapping.hf_names].our_names
            mapping = mapping._replace(our_names=(*fused_with, name))
        by_hf_names[mapping.hf_names] = mapping
    return list(by_hf_names.values())


def _map_tensor(family: Family, model: ModelConfig, name: str) -> TensorMapping:
    """Look one of our tensors, such as `blocks.3.mixer.q.weight`, up in the family's table."""
    layer = None
    local_name = name
    if name.startswith("blocks."):
        _, layer, local_name = name.split(".", 2)

    if model.moe and local_name.startswith("ffn.experts."):
        template = family.tensor_names[local_name]
        experts = range(model.moe.num_experts)
        hf_names = tuple(f"{template.format(layer=layer, expert=expert)}.weight" for expert in experts)
        # We store an expert's down projection as [in, out].
        return TensorMapping((name,), hf_names, transposed=local_name == "ffn.experts.down")

    module, parameter = local_name.rsplit(".", 1)
    hf_module = family.tensor_names[module].format(layer=layer)
    transposed = family.transposes_block_weights and layer is not None
    return TensorMapping((name,), (f"{hf_module}.{parameter}",), transposed)


def _to_rope_layout(tensor: Tensor, model: ModelConfig) -> Tensor:
    """Permute each head's rotated channels from the other RoPE layout into the model's.

    Of n rotated channels, the pair (2j, 2j + 1) in `interleaved` is (j, j + n / 2) in `half`. Queries and keys are
    permuted alike, so attention scores do not change.
    """
    heads = tensor.unflatten(0, (-1, model.head_size))
    rotated, rest = heads.split([model.rope_channels, model.head_size - model.rope_channels], dim=1)
    old_grid = (-1, 2) if model.rope_layout == "half" else (2, -1)
    permuted = rotated.unflatten(1, old_grid).transpose(1, 2).flatten(1, 2)
    return torch.cat([permuted, rest], dim=1).flatten(0, 1)


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without the copy if there is only one tensor."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors))
