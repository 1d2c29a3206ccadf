"""Commands that take a trained model."""

from typing import Annotated, Any

from typer import Argument, Option

ModelPath = Annotated[str, Argument(help="A run folder or one of its checkpoints, local or in an object store.")]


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
) -> None:
    """Continue a prompt."""
    from dalsegno.models import load_model

    sampling: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    print(
        load_model(model).generate(
            prompt, max_new_tokens, **sampling, speculative=speculative, suffix=suffix, steps=steps
        )
    )


COMMANDS = [generate]
