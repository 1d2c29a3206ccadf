"""Write a model in the format of a stock transformers class, and verify that the class computes our logits."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from llm.checkpoint.export import write_weights
from llm.config.model import ModelConfig
from llm.data.tokenizer import Tokenizer
from llm.data.tokenizer_files import GENERATION_FILE
from llm.errors import RunError
from llm.hf.family import Family
from llm.hf.folder import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from llm.hf.matching import FamilyMatch, nearest_family
from llm.hf.tensors import build_on_meta, export_tensors
from llm.model.positions import rope_tables
from llm.model.transformer import Transformer
from llm.stores import open_store

LOGIT_TOLERANCE = 1e-4  # relative to the largest logit, or to 1 if all are smaller
_CHECK_BATCH_SIZE = 4
_CHECK_SEQ_LEN = 48
_ADVICE = "Nothing was written. With --format dalsegno the model is exported in our own format."


def choose_family(net: Transformer) -> FamilyMatch:
    """Find the family to export to, and what it cannot represent: settings, or else classes of layers."""
    model = _single_head_config(net)
    match = nearest_family(model, net.max_seq_len)
    if match.unsupported:
        return match

    # A family knows only the mixers and feed-forwards that its own config.json would build.
    hf_config = match.family.to_hf_config(model, net.max_seq_len)
    family_net = build_on_meta(match.family.from_hf_config(hf_config).model, net.max_seq_len)
    unknown_layers = set()
    for block, family_block in zip(net.blocks, family_net.blocks, strict=False):  # ours may have further heads
        if type(block.mixer) is not type(family_block.mixer):
            unknown_layers.add(f"the mixer {type(block.mixer).__name__}")
        if type(block.ffn) is not type(family_block.ffn):
            unknown_layers.add(f"the feed-forward {type(block.ffn).__name__}")
    return FamilyMatch(match.family, sorted(unknown_layers))


def write_hf_model(folder: Path, family: Family, net: Transformer, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """Write the weights, the tokenizer and config.json. Of a multi-token model, only the first head is written."""
    model = _single_head_config(net)
    hf_config = family.to_hf_config(model, net.max_seq_len)

    further_heads = tuple(f"blocks.{layer}." for layer in range(model.n_layers, net.config.n_layers))
    state_dict = {name: tensor for name, tensor in net.state_dict().items() if not name.startswith(further_heads)}
    exported_model = family.from_hf_config(hf_config).model
    hf_tensors = export_tensors(family, exported_model, net.max_seq_len, state_dict, model.rope_layout)
    _write_safetensors(folder, ((name, tensor.to(dtype)) for name, tensor in hf_tensors))

    _write_tokenizer(folder, tokenizer, net.max_seq_len)

    hf_config.update(_special_token_ids(tokenizer))
    hf_config["torch_dtype"] = str(dtype).removeprefix("torch.")
    open_store(folder).write_json(CONFIG_FILE, hf_config)


def _single_head_config(net: Transformer) -> ModelConfig:
    """Return the config of the trunk and the first prediction head, which together are an ordinary model."""
    model = net.config
    n_layers = model.n_layers - net.head_spec.heads + 1
    moe = model.moe
    if moe and moe.layers is not None:
        moe_layers = tuple(layer for layer in moe.layers if layer < n_layers)
        moe = moe.model_copy(update={"layers": moe_layers}) if moe_layers else None
    return model.model_copy(update={"n_layers": n_layers, "moe": moe, "mixers": model.mixers[:n_layers]})


def _write_safetensors(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the tensors under transformers' file names: one file, or several and an index."""
    files = write_weights(folder, tensors)
    if len(files) == 1:
        files[0].path.rename(folder / WEIGHTS_FILE)
        return

    weight_map = {}
    for number, file in enumerate(files, start=1):
        file_name = f"model-{number:05}-of-{len(files):05}.safetensors"
        file.path.rename(folder / file_name)
        for tensor_name in file.tensors:
            weight_map[tensor_name] = file_name
    total_size = sum(file.bytes for file in files)
    open_store(folder).write_json(INDEX_FILE, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def _write_tokenizer(folder: Path, tokenizer: Tokenizer, max_seq_len: int) -> None:
    tokenizer_config: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    tokenizer_config.update(tokenizer.special_tokens)
    if tokenizer.extras.additional_special_tokens:
        tokenizer_config["additional_special_tokens"] = tokenizer.extras.additional_special_tokens
    # Every version of transformers reads templates from this file, and a template's name never becomes a path.
    templates = tokenizer.extras.chat_templates
    if len(templates) == 1 and tokenizer.chat_template is not None:
        tokenizer_config["chat_template"] = tokenizer.chat_template
    elif templates:
        tokenizer_config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    store = open_store(folder)
    store.write("tokenizer.json", _tokenizer_json(tokenizer))
    store.write_json("tokenizer_config.json", tokenizer_config)
    if tokenizer.extras.stop_ids or tokenizer.pad_id is not None:
        store.write_json(GENERATION_FILE, _special_token_ids(tokenizer))


def _special_token_ids(tokenizer: Tokenizer) -> dict[str, Any]:
    """The ids for config.json and generation_config.json. One that is left out would get the class's own default."""
    return {
        "bos_token_id": tokenizer.bos_id,
        "eos_token_id": tokenizer.stop_ids if tokenizer.extras.stop_ids else tokenizer.eos_id,
        "pad_token_id": tokenizer.pad_id,
    }


def _tokenizer_json(tokenizer: Tokenizer) -> bytes:
    """Serialize the tokenizer so that transformers prepends a BOS token exactly if training did."""
    if tokenizer.backend.encode("").ids == tokenizer.prefix_ids:
        return tokenizer.serialized
    backend = tokenizer.copy().backend
    prefix_tokens = [backend.id_to_token(token_id) for token_id in tokenizer.prefix_ids]
    special_tokens = list(zip(prefix_tokens, tokenizer.prefix_ids, strict=True))
    backend.post_processor = TemplateProcessing([*prefix_tokens, "$A"], special_tokens=special_tokens)
    return backend.to_str().encode()


@torch.no_grad()
def reference_logits(net: Transformer) -> tuple[Tensor, Tensor]:
    """Return a fixed batch of random token ids and our logits for it, as input to `verify_export`."""
    shape = (_CHECK_BATCH_SIZE, min(_CHECK_SEQ_LEN, net.max_seq_len))
    input_ids = torch.randint(net.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return input_ids, net(input_ids)


@torch.no_grad()
def verify_export(folder: Path, input_ids: Tensor, our_logits: Tensor, model: ModelConfig) -> float:
    """Load the folder with transformers, and return the largest difference from our float32 logits.

    Raises RunError if the folder does not load cleanly, or if the difference exceeds the tolerance.
    """
    import transformers

    transformers.logging.disable_progress_bar()
    library = f"transformers {transformers.__version__}"
    try:
        hf_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        hf_logits = hf_model.float().eval()(input_ids).logits
    except Exception as error:  # transformers' configs and models raise many types of their own
        reason = " ".join(str(error).split())[:300]
        raise RunError(f"{library} does not run the export: {reason} {_ADVICE}") from None

    for problem in ("missing", "unexpected", "mismatched"):
        keys = loading_info.get(f"{problem}_keys")
        if keys:
            raise RunError(f"{library} finds {next(iter(keys))} {problem} in the export. {_ADVICE}")

    if (model.rope_scaling is not None or model.rope_fraction < 1) and not _has_our_rope(hf_model, model):
        raise RunError(f"{library} computes other frequencies of RoPE from the export than ours. {_ADVICE}")

    differences = (hf_logits - our_logits).abs().amax(dim=(1, 2)).sort().values  # one for each sequence, ascending
    if model.moe is not None:
        # Rounding can flip a router's near tie, which changes the rest of that sequence. A wrong tensor changes all.
        differences = differences[:-1]
    difference = differences[-1].item()
    limit = LOGIT_TOLERANCE * max(our_logits.abs().max().item(), 1.0)
    if not difference <= limit:  # written this way so that NaN fails
        raise RunError(f"The logits of {library} differ from ours by {difference:.3g}. {_ADVICE}")
    return difference


def _has_our_rope(hf_model: Any, model: ModelConfig) -> bool:
    """Compare RoPE's sines at position 1. A scaling changes the slow frequencies, which short sequences hardly show."""
    position = torch.ones(1, 1, dtype=torch.int64)
    _, our_sines = rope_tables(position, model.rope_channels, model.rope_theta, model.rope_scaling)
    _, hf_sines = hf_model.base_model.rotary_emb(our_sines, position)
    expected = our_sines.flatten().repeat(2)  # transformers has a sine for each channel, and we for each pair
    return hf_sines.numel() == len(expected) and torch.allclose(hf_sines.flatten(), expected, rtol=1e-5, atol=0)
