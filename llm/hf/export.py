"""Write a model for a stock transformers class, and check that the class computes what we do."""

from pathlib import Path

import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from llm.checkpoint.export import write_weights
from llm.config.model import ModelConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import RunError
from llm.hf.families import Family, read_config, write_config
from llm.hf.folder import CONFIG, INDEX, WEIGHTS
from llm.hf.names import export_tensors
from llm.model.transformer import Transformer
from llm.stores import open_store

TOLERANCE = 1e-4  # of the largest logit, or of 1 if that is smaller
_PROBE = (4, 48)  # rows and tokens
_CURE = "Nothing was written. With --format dalsegno the model is exported in our own format."


def first_head(model: ModelConfig, heads: int) -> ModelConfig:
    """A multi-token model's trunk and first head are an ordinary model."""
    count, moe = model.n_layers - heads + 1, model.moe
    if moe and moe.layers is not None:
        layers = tuple(layer for layer in moe.layers if layer < count)
        moe = moe.model_copy(update={"layers": layers}) if layers else None
    return model.model_copy(update={"n_layers": count, "moe": moe, "mixers": model.mixers[:count]})


def write_stock(folder: Path, family: Family, net: Transformer, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    model, store = first_head(net.config, net.role.heads), open_store(folder)
    config = write_config(family, model, net.max_seq_len)
    further_heads = tuple(f"blocks.{layer}." for layer in range(model.n_layers, net.config.n_layers))
    ours = {name: tensor for name, tensor in net.state_dict().items() if not name.startswith(further_heads)}
    interleaved = model.positions == "rope" and model.rope_layout == "interleaved"
    theirs = export_tensors(family, read_config(config, "")[1].model, net.max_seq_len, ours, interleaved)
    files = write_weights(folder, ((name, tensor.to(dtype)) for name, tensor in theirs))

    names = [f"model-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1)]
    for file, name in zip(files, names, strict=True):
        file.path.rename(folder / (name if len(files) > 1 else WEIGHTS))
    if len(files) > 1:
        places = {tensor: name for file, name in zip(files, names, strict=True) for tensor in file.tensors}
        store.write_json(INDEX, {"metadata": {"total_size": sum(file.bytes for file in files)}, "weight_map": places})

    ids = {"bos": tokenizer.bos_id, "eos": tokenizer.eos_id}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": net.max_seq_len,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    tokens = {f"{kind}_token": tokenizer.backend.id_to_token(id) for kind, id in ids.items() if id is not None}
    store.write("tokenizer.json", _as_trained(tokenizer))
    store.write_json("tokenizer_config.json", settings | tokens)
    config |= {f"{kind}_token_id": id for kind, id in ids.items()}
    store.write_json(CONFIG, config | {"torch_dtype": str(dtype).removeprefix("torch.")})


def _as_trained(tokenizer: Tokenizer) -> bytes:
    """transformers adds the tokens that the file asks for, which must be those that the model saw before a text."""
    if tokenizer.backend.encode("").ids == tokenizer.prefix_ids:
        return tokenizer.serialized
    model = tokenizer.copy().backend
    lead = [(model.id_to_token(index), index) for index in tokenizer.prefix_ids]
    model.post_processor = TemplateProcessing([*(token for token, _ in lead), "$A"], special_tokens=lead)
    return model.to_str().encode()


@torch.no_grad()
def probe(net: Transformer) -> tuple[Tensor, Tensor]:
    """Some ids, and our logits for them."""
    shape = _PROBE[0], min(_PROBE[1], net.max_seq_len)
    ids = torch.randint(net.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    return ids, net(ids)


@torch.no_grad()
def compare(folder: Path, ids: Tensor, logits: Tensor, routed: bool) -> float:
    """Load the folder as its users will, and return the largest difference from our float32 logits."""
    import transformers

    transformers.logging.disable_progress_bar()
    library = f"transformers {transformers.__version__}"
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        theirs = model.float().eval()(ids).logits
    except Exception as error:  # Its configs and classes refuse with types of their own.
        raise RunError(f"{library} does not run the export: {' '.join(str(error).split())[:300]} {_CURE}") from None
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := report.get(f"{kind}_keys"):
            raise RunError(f"{library} finds {next(iter(keys))} {kind} in the export. {_CURE}")
    by_row = (theirs - logits).abs().amax(dim=(1, 2)).sort().values
    # Rounding can turn a router's near tie, which changes the rest of that row. A wrong tensor changes every row.
    difference = by_row[-2 if routed else -1].item()
    if not difference <= TOLERANCE * max(logits.abs().max().item(), 1.0):
        raise RunError(f"The logits of {library} differ from ours by {difference:.3g}. {_CURE}")
    return difference
