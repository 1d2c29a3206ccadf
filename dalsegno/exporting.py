"""`dalsegno export` and `dalsegno average`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from dalsegno.models import Model, load_model
from llm.checkpoint.description import differences
from llm.checkpoint.export import ExportDestination, write_export
from llm.errors import UserError
from llm.hf.export import compare, first_head, probe, write_stock
from llm.hf.families import nearest_family


def export(
    location: str,
    out: str,
    *,
    dtype: str = "float32",
    format: str = "auto",
    average: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """`format` is transformers, dalsegno, or auto for the first wherever a stock class holds the model."""
    destination, kind = ExportDestination(out, overwrite), getattr(torch, dtype)
    model = load_model(location, "cpu", average)
    net, heads = model.net, model.net.role.heads
    result: dict[str, Any] = {"path": destination.store.url, "made_from": model.origin, "dtype": dtype}
    family, lacking = nearest_family(first_head(net.config, heads), net.max_seq_len)
    obstacle = lacking and f"{family.architecture}, the nearest, lacks {', '.join(lacking)}"
    if model.objective.name == "flow_matching":
        obstacle = "none has objective.name=flow_matching"
    if obstacle and format == "transformers":
        raise UserError(f"No transformers class holds this model: {obstacle}. Give --format dalsegno.")
    if obstacle or format == "dalsegno":
        if format == "auto":
            result["reason"] = f"no transformers class holds this model: {obstacle}"
        with destination.staging() as folder:
            write_export(folder, net, model.description, model.tokenizer, kind, {"made_from": [model.origin]})
        return result | {"format": "dalsegno"}

    result |= {"format": "transformers", "class": family.architecture}
    if heads > 1:
        result["left_out"] = f"{heads - 1} of {heads} prediction heads, which --format dalsegno keeps"
    for parameter in net.parameters():
        parameter.detach().copy_(parameter.detach().to(kind))  # so that both sides compute with the same values
    with destination.staging() as folder:
        write_stock(folder, family, net, model.tokenizer, kind)
        (ids, logits), routed = probe(net), net.config.moe is not None
        net.to("meta")  # their copy needs the memory
        result["logit_difference"] = compare(folder, ids, logits, routed)
    return result


def average_models(
    locations: Sequence[str],
    out: str,
    weights: Sequence[float] | None = None,
    *,
    average: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the weighted mean of stored models in our own format, holding two at a time."""
    if len(locations) < 2:
        raise UserError("Name two models or more, as in runs/mine/checkpoints/step-*.")
    weights = [1.0] * len(locations) if weights is None else weights
    if len(weights) != len(locations) or not all(0 < weight < math.inf for weight in weights):
        raise UserError(f"--weights needs {len(locations)} numbers above 0, one for each model in turn.")
    destination = ExportDestination(out, overwrite)
    mean = load_model(locations[0], "cpu", average)
    origins, own = [mean.origin], mean.net.state_dict()
    for index in range(1, len(locations)):
        model = load_model(locations[index], "cpu", average)
        _check_alike(mean, model)
        # A running mean leaves what all share, such as spectral filters, exactly as it is.
        for name, value in model.net.state_dict().items():
            own[name].lerp_(value, weights[index] / sum(weights[: index + 1]))
        origins.append(model.origin)
        del model
    about = {"made_from": origins, "weights": [weight / sum(weights) for weight in weights]}
    with destination.staging() as folder:
        write_export(folder, mean.net, mean.description, mean.tokenizer, torch.float32, about)
    return {"path": destination.store.url, "format": "dalsegno", **about}


def _check_alike(one: Model, other: Model) -> None:
    found = {f"model.{key}": pair for key, pair in differences(one.net.config, other.net.config).items()}
    found["model.pad_vocab_to"] = len(one.net.embedding.weight), len(other.net.embedding.weight)
    found["max_seq_len"] = one.net.max_seq_len, other.net.max_seq_len
    found["the tokenizer"] = one.tokenizer.fingerprint[:8], other.tokenizer.fingerprint[:8]
    for key in ("name", "heads", "source", "exponent", "cond_dim"):
        found[f"objective.{key}"] = getattr(one.objective, key, None), getattr(other.objective, key, None)
    if unlike := [f"{key} ({first} and {second})" for key, (first, second) in found.items() if first != second]:
        raise UserError(f"{one.origin} and {other.origin} cannot be averaged. They differ in {', '.join(unlike)}.")
