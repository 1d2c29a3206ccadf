"""`torch.compile` for the functions that are compiled even when the blocks are not."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function compiled for static shapes. Every caller gets the same one, so it is compiled once."""
    return torch.compile(function, dynamic=False)
