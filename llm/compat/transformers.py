"""Patches that apply while transformers loads a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch


@contextlib.contextmanager
def refusing_pickles() -> Iterator[None]:
    """Raise ValueError if anything in this context calls `torch.load`.

    `use_safetensors=True` does not rule that out. transformers opens each file by its suffix, and a model's index or
    its config can name a pickle.
    """
    refusals: list[ValueError] = []

    def refuse(file: Any, *_: Any, **__: Any) -> NoReturn:
        error = ValueError(f"{file} is not a safetensors file. Pickled weights can run code, so they are never read.")
        refusals.append(error)
        raise error

    original = torch.load
    torch.load = refuse  # type: ignore[assignment, unused-ignore]
    try:
        yield
    finally:
        torch.load = original
        if refusals:  # transformers may have replaced the error with one of its own
            raise refusals[0]
