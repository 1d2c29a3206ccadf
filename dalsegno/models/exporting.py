"""The work of `dalsegno export` and `dalsegno average`. Each returns what its command prints."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dalsegno.models.loaded import LoadedModel, load_model
from llm.checkpoint.description import differences
from llm.checkpoint.export import ExportDestination, write_export
from llm.errors import UserError
from llm.hf.export import choose_family, reference_logits, verify_export, write_hf_model
from llm.hf.family import Family


def export(
    location: str,
    out: str,
    *,
    dtype: str = "float32",
    format: str = "auto",
    average: str | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write the weights and tokenizer of the model at `location` to `out`.

    `format` is transformers, dalsegno or auto, which means transformers if one of its classes can represent the model.
    """
    destination = ExportDestination(out, overwrite)
    torch_dtype = getattr(torch, dtype)
    model = load_model(location, "cpu", average, trust_code)
    result: dict[str, Any] = {"path": destination.store.url, "made_from": model.origin, "dtype": dtype}

    family, unsupported = choose_family(model.net)
    obstacle = None
    if model.objective.name == "flow_matching":
        obstacle = "none has objective.name=flow_matching"
    elif unsupported:
        obstacle = f"{family.architecture}, the nearest, lacks {', '.join(unsupported)}"

    if obstacle is None and format != "dalsegno":
        return result | _export_for_transformers(model, family, destination, torch_dtype)
    if format == "transformers":
        raise UserError(f"No transformers class can represent this model: {obstacle}. Give --format dalsegno.")

    if format == "auto":
        result["reason"] = f"no transformers class can represent this model: {obstacle}"
    with destination.staging() as folder:
        write_export(folder, model.net, model.description, model.tokenizer, torch_dtype, {"made_from": [model.origin]})
    result["format"] = "dalsegno"
    return result


def _export_for_transformers(
    model: LoadedModel, family: Family, destination: ExportDestination, dtype: torch.dtype
) -> dict[str, Any]:
    """Write the model, and publish it only if transformers computes the same logits. This frees `model`'s weights."""
    net = model.net
    result: dict[str, Any] = {"format": "transformers", "class": family.architecture}
    num_heads = net.head_spec.heads
    if num_heads > 1:
        result["left_out"] = f"{num_heads - 1} of {num_heads} prediction heads, which --format dalsegno keeps"

    # Round our weights as the export will, so that both sides of the comparison compute with the same values.
    for parameter in net.parameters():
        weight = parameter.detach()
        weight.copy_(weight.to(dtype))

    with destination.staging() as folder:
        write_hf_model(folder, family, net, model.tokenizer, dtype)
        input_ids, logits = reference_logits(net)
        net.to("meta")  # transformers' copy needs the memory
        result["logit_difference"] = verify_export(folder, input_ids, logits, net.config)
    return result


def average_models(
    locations: Sequence[str],
    out: str,
    weights: Sequence[float] | None = None,
    *,
    average: str | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Write the weighted mean of stored models in our own format. Only two are in memory at a time."""
    if len(locations) < 2:
        raise UserError("Name two models or more, as in runs/mine/checkpoints/step-*.")
    if weights is None:
        weights = [1.0] * len(locations)
    if len(weights) != len(locations) or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"--weights needs {len(locations)} numbers above 0, one for each model in turn.")
    destination = ExportDestination(out, overwrite)

    mean = load_model(locations[0], "cpu", average, trust_code)
    mean_tensors = mean.net.state_dict()
    origins = [mean.origin]
    for index in range(1, len(locations)):
        model = load_model(locations[index], "cpu", average, trust_code)
        _check_compatible(mean, model)
        # A running mean leaves a tensor that all models share, such as the spectral filters, exactly as it is.
        fraction = weights[index] / sum(weights[: index + 1])
        for name, tensor in model.net.state_dict().items():
            if tensor.is_floating_point():
                mean_tensors[name].lerp_(tensor, fraction)
            elif not torch.equal(mean_tensors[name], tensor):
                raise UserError(f"{name} differs in {mean.origin} and {model.origin}, and {tensor.dtype} has no mean.")
        origins.append(model.origin)
        del model  # before the next one is loaded

    provenance = {"made_from": origins, "weights": [weight / sum(weights) for weight in weights]}
    with destination.staging() as folder:
        write_export(folder, mean.net, mean.description, mean.tokenizer, torch.float32, provenance)
    return {"path": destination.store.url, "format": "dalsegno", **provenance}


def _check_compatible(first: LoadedModel, second: LoadedModel) -> None:
    """Refuse to average two models that differ in architecture, tokenizer or objective."""
    pairs = {f"model.{key}": pair for key, pair in differences(first.net.config, second.net.config).items()}
    pairs["model.pad_vocab_to"] = (len(first.net.embedding.weight), len(second.net.embedding.weight))
    pairs["max_seq_len"] = (first.net.max_seq_len, second.net.max_seq_len)
    pairs["the tokenizer"] = (first.tokenizer.fingerprint[:8], second.tokenizer.fingerprint[:8])
    for key in ("name", "heads", "source", "exponent", "cond_dim"):
        pairs[f"objective.{key}"] = (getattr(first.objective, key, None), getattr(second.objective, key, None))

    mismatches = []
    for key, (first_value, second_value) in pairs.items():
        if first_value != second_value:
            mismatches.append(f"{key} ({first_value} and {second_value})")
    if mismatches:
        raise UserError(
            f"{first.origin} and {second.origin} cannot be averaged. They differ in {', '.join(mismatches)}."
        )
