"""Commands that take a trained model."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Argument, Option

from dalsegno.commands.options import AsJson
from dalsegno.commands.printing import show
from llm.errors import UserError

Convention = StrEnum("Convention", ["token", "harness"])
Device = StrEnum("Device", ["auto", "cpu", "gpu"])
Dtype = StrEnum("Dtype", ["float32", "bf16"])
Format = StrEnum("Format", ["auto", "transformers", "dalsegno"])

ModelPath = Annotated[
    str, Argument(help="A run folder, a checkpoint or an exported folder, local or in an object store; or hf:NAME.")
]
Average = Annotated[str | None, Option(metavar="NAME", help="One of a checkpoint's averages, not its live weights.")]
OnDevice = Annotated[Device, Option(help="By default a GPU, if there is one.")]
Out = Annotated[str, Option(help="A folder or an object-store URL.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an export that is at --out.")]


def generate(
    model: ModelPath,
    prompt: Annotated[str, Option(help="The text to continue.")] = "",
    max_new_tokens: Annotated[
        int | None, Option(min=1, help="100 by default, or fewer if a flow's row is full.")
    ] = None,
    temperature: Annotated[float | None, Option(min=0, help="1 by default; 0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, Option(min=1, help="Draw among the K likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(min=0, max=1, help="Draw among the likeliest that add up to P.")] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same text.")] = 0,
    speculative: Annotated[bool, Option("--speculative", help="Multi-token models: greedy text, with drafts.")] = False,
    suffix: Annotated[str, Option(help="Flow models: text to follow, so that the gap is filled in.")] = "",
    steps: Annotated[int | None, Option(min=1, help="Flow models: sampler steps; by default the config's.")] = None,
    average: Average = None,
    device: OnDevice = Device.auto,
) -> None:
    """Continue a prompt."""
    from dalsegno.models.loaded import load_model

    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    print(
        load_model(model, device, average).generate(
            prompt, max_new_tokens, **sampling, speculative=speculative, suffix=suffix, steps=steps
        )
    )


def eval(
    model: ModelPath,
    data: Annotated[
        str | None, Option(help="A prepared data set (its validation split, if any), or raw files.")
    ] = None,
    task: Annotated[str | None, Option(help="A multiple-choice file, or hellaswag to fetch that.")] = None,
    convention: Annotated[Convention | None, Option(help="How a task is scored; token by default.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Only the first so many rows, or items.")] = None,
    seq_len: Annotated[int | None, Option(min=2, help="Tokens in a row of --data; by default all that fit.")] = None,
    endings: Annotated[bool, Option("--endings", help="Also give each ending's negative log-likelihood.")] = False,
    average: Average = None,
    ranks: Annotated[int | None, Option("-n", "--nproc", min=1, help="Ranks; by default one a GPU.")] = None,
    device: OnDevice = Device.auto,
    batch_tokens: Annotated[int | None, Option(min=1, help="In a pass: 16,384 on a GPU and 1,024 on a CPU.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score a model: its loss on a data set, or its accuracy on a multiple-choice task."""
    given = dict(locals())
    if not (data or task):
        raise UserError("There is nothing to score. Give --data, --task, or both.")
    if not task and (convention or endings):
        raise UserError(f"--{'convention' if convention else 'endings'} needs --task.")
    if not data and seq_len:
        raise UserError("--seq-len needs --data.")
    from dalsegno.commands import eval_rank
    from dalsegno.launch.launcher import LaunchConfig, launch
    from dalsegno.planning.gpu_count import visible_gpus
    from llm.eval.job import EvalJob

    given["task"] = {"path": task, "convention": str(convention or "token"), "limit": limit} if task else None
    given["device"] = str(device)
    job = EvalJob(**{key: given[key] for key in EvalJob.model_fields})
    ranks = ranks or (1 if device == "cpu" else max(visible_gpus(), 1))
    raise typer.Exit(launch([job.model_dump_json()], LaunchConfig(ranks), grace=10, module=eval_rank.__name__))


def export(
    model: ModelPath,
    out: Out,
    dtype: Annotated[Dtype, Option(help="The type of the stored weights.")] = Dtype.float32,
    format: Annotated[Format, Option(help="auto: for transformers, if a stock class holds the model.")] = Format.auto,
    average: Average = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write a model's weights as safetensors, with its tokenizer."""
    from dalsegno.models import exporting

    kind = "bfloat16" if dtype == "bf16" else "float32"
    show(exporting.export(model, out, dtype=kind, format=format, average=average, overwrite=overwrite), as_json)


def average(
    models: Annotated[list[str], Argument(help="Checkpoints, or other models of one architecture and tokenizer.")],
    out: Out,
    weights: Annotated[str | None, Option(metavar="W,W,...", help="One for each model; equal by default.")] = None,
    average: Average = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Write the mean of several models' weights."""
    try:
        shares = None if weights is None else [float(weight) for weight in weights.split(",")]
    except ValueError:
        raise UserError(f"--weights {weights}: give numbers with commas between them, as in 1,1,2.") from None
    from dalsegno.models import exporting

    show(exporting.average_models(models, out, shares, average=average, overwrite=overwrite), as_json)


COMMANDS: list[Any] = [generate, eval, export, average]
