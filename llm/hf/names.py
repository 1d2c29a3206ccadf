"""The one table of tensor names, for import and export alike."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llm.config.model import ModelConfig
from llm.errors import UserError
from llm.hf.families import Family
from llm.model.transformer import Transformer

# Modules, ours to theirs. {0} is a block's number and {e} an expert's. Those of ours that share a name are joined.
_GPT2 = {
    "embedding": "transformer.wte",
    "positions": "transformer.wpe",
    "norm": "transformer.ln_f",
    "output": "lm_head",
    "mixer_norm": "transformer.h.{0}.ln_1",
    "mixer.q": "transformer.h.{0}.attn.c_attn",
    "mixer.k": "transformer.h.{0}.attn.c_attn",
    "mixer.v": "transformer.h.{0}.attn.c_attn",
    "mixer.out": "transformer.h.{0}.attn.c_proj",
    "ffn_norm": "transformer.h.{0}.ln_2",
    "ffn.up": "transformer.h.{0}.mlp.c_fc",
    "ffn.down": "transformer.h.{0}.mlp.c_proj",
}
_BLOCK = "model.layers.{0}."
_LLAMA = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "mixer_norm": _BLOCK + "input_layernorm",
    **{f"mixer.{name}": f"{_BLOCK}self_attn.{name}_proj" for name in "qkv"},
    **{f"mixer.{name}_norm": f"{_BLOCK}self_attn.{name}_norm" for name in "qk"},
    "mixer.out": _BLOCK + "self_attn.o_proj",
    "ffn_norm": _BLOCK + "post_attention_layernorm",
    **{f"ffn.{name}": f"{_BLOCK}mlp.{name}_proj" for name in ("gate", "up", "down")},
    "ffn.router": _BLOCK + "mlp.gate",
    **{f"ffn.experts.{name}": f"{_BLOCK}mlp.experts.{{e}}.{name}_proj" for name in ("gate", "up", "down")},
}
_MIXTRAL = _LLAMA | {
    "ffn.router": _BLOCK + "block_sparse_moe.gate",
    "ffn.experts.gate": _BLOCK + "block_sparse_moe.experts.{e}.w1",
    "ffn.experts.down": _BLOCK + "block_sparse_moe.experts.{e}.w2",
    "ffn.experts.up": _BLOCK + "block_sparse_moe.experts.{e}.w3",
}
_STARCODER2 = _LLAMA | {"ffn.up": _BLOCK + "mlp.c_fc", "ffn.down": _BLOCK + "mlp.c_proj"}
_TABLES = {"gpt2": _GPT2, "mixtral": _MIXTRAL, "starcoder2": _STARCODER2}
_CONSTANTS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")  # older files keep them


class Link(NamedTuple):
    """Our tensors, one below the other, are their tensors, one below the other."""

    ours: tuple[str, ...]
    theirs: tuple[str, ...]
    transposed: bool

    def to_theirs(self, ours: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = _joined(ours).chunk(len(self.theirs))
        return {name: part.t() if self.transposed else part for name, part in zip(self.theirs, parts, strict=True)}

    def to_ours(self, theirs: Sequence[Tensor]) -> dict[str, Tensor]:
        whole = _joined([part.t() if self.transposed else part for part in theirs])
        return dict(zip(self.ours, whole.chunk(len(self.ours)), strict=True))


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _links(family: Family, model: ModelConfig, max_seq_len: int) -> tuple[list[Link], dict[str, Tensor]]:
    """The links, and our tensors on the meta device, with no rows of padding."""
    with torch.device("meta"):
        shapes = Transformer(model.model_copy(update={"pad_vocab_to": 1}), max_seq_len).state_dict()
    table, found = _TABLES.get(family.model_type, _LLAMA), dict[tuple[str, ...], Link]()
    for name in shapes:
        layer, inner = name.split(".", 2)[1:] if name.startswith("blocks.") else ("", name)
        stacked = inner.startswith("ffn.experts.")
        module, leaf = (inner, "weight") if stacked else inner.rsplit(".", 1)
        experts = range(model.moe.num_experts if stacked and model.moe else 1)
        theirs = tuple(f"{table[module].format(layer, e=expert)}.{leaf}" for expert in experts)
        # GPT-2 stores a block's matrices as input x output, and so do we an expert's last.
        transposed = module == "ffn.experts.down" or (table is _GPT2 and bool(layer))
        found[theirs] = Link((*found[theirs].ours, name) if theirs in found else (name,), theirs, transposed)
    return list(found.values()), shapes


def export_tensors(
    family: Family, held: ModelConfig, max_seq_len: int, ours: Mapping[str, Tensor], interleaved: bool
) -> Iterator[tuple[str, Tensor]]:
    """Our tensors under their names. `held` is the model as the family's config describes it."""
    links, shapes = _links(family, held, max_seq_len)
    if unplaced := ours.keys() - shapes.keys():
        raise UserError(f"{family.architecture} has no place for {min(unplaced)}.")

    def value(name: str) -> Tensor:
        if name not in ours and name.endswith(".bias"):
            return torch.zeros(shapes[name].shape)
        tensor = ours[name][: len(shapes[name])]
        if interleaved and re.search(r"\.mixer\.[qk](_norm)?\.", name):
            # In each head, RoPE's pair (2j, 2j + 1) goes to (j, j + D/2). Queries and keys move alike.
            return tensor.unflatten(0, (-1, held.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
        return tensor

    for link in links:
        yield from link.to_theirs([value(name) for name in link.ours]).items()


def import_tensors(
    family: Family, model: ModelConfig, max_seq_len: int, stored: Iterable[tuple[str, Tensor]], where: str
) -> Iterator[tuple[str, Tensor]]:
    """Their tensors under our names, each as soon as all its parts have come. None is passed over or made up."""
    links, shapes = _links(family, model, max_seq_len)
    awaited = {
        name: (link, tensor.shape)
        for link in links
        for name, tensor in link.to_theirs([shapes[own] for own in link.ours]).items()
    }
    embedding, prefix = links[0].theirs[0], links[0].theirs[0].partition(".")[0]
    parts: dict[str, Tensor] = {}
    tied: list[Tensor] = []
    for name, tensor in stored:
        name = name if name.startswith((f"{prefix}.", "lm_head.")) else f"{prefix}.{name}"
        if model.tie_embeddings and name in (embedding, "lm_head.weight"):
            tied.append(tensor)
            if not torch.equal(tied[0], tensor):
                raise UserError(f"{where} sets tie_word_embeddings, but its lm_head.weight is not its embedding.")
            name = embedding
            if len(tied) > 1:
                continue
        if _CONSTANTS.fullmatch(name):
            continue
        if name not in awaited:
            raise UserError(f"{where} has {name}, for which its config.json leaves no place.")
        link, shape = awaited.pop(name)
        if tensor.shape != shape or not tensor.is_floating_point():
            found = f"{list(tensor.shape)} of {tensor.dtype}"
            raise UserError(f"{where} has {name} as {found}, and its config.json calls for {list(shape)} of floats.")
        parts[name] = tensor
        if all(part in parts for part in link.theirs):
            yield from link.to_ours([parts.pop(part) for part in link.theirs]).items()
    if awaited:
        raise UserError(f"{where} lacks {next(iter(awaited))}, which its config.json calls for.")
