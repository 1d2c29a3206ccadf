"""The values that an optimizer's state may consist of: how they are stored without pickle, and compared.

None, booleans, numbers, strings and lists are stored as JSON has them. Any other value is a JSON object:
`{"tuple": [...]}`, `{"dict": [[key, value], ...]}`, or `{"tensor": name, ...}` for a tensor in the safetensors files.
"""

import logging
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from llm.checkpoint.reader import Checkpoint
from llm.checkpoint.tensors import SAFETENSORS_DTYPES, dtype_name, load_tensors
from llm.parallel.shards import local_shard
from llm.stores.base import checksum

# An optimizer may refer to these, but they are not its state.
_NOT_STATE = (nn.Module, nn.Parameter, DeviceMesh, logging.Logger, type, types.ModuleType)


class UnsavableValue(Exception):
    """A value cannot be stored, or could not be loaded under another parallel layout."""


class ValueEncoder:
    """Turns values into JSON, and collects the tensors in them. `sharded` says whether the model is."""

    def __init__(self, sharded: bool) -> None:
        self.sharded = sharded
        self.tensors: dict[str, Tensor] = {}
        self.replicated: dict[str, Tensor] = {}  # those of `tensors` that are not laid out like a parameter
        self._encoded: dict[int, dict[str, Any]] = {}  # by id(), so that a tensor used twice is restored as one

    def encode(self, value: Any, name: str, parameter: Tensor | None = None) -> Any:
        """`name` is the value's path in the checkpoint. `parameter` is the one whose state it is, if any."""
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, float):
            return float(value)
        if isinstance(value, Tensor):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = self._encode_tensor(value, name, parameter)
            return self._encoded[id(value)]
        if type(value) in (list, tuple):
            items = [self.encode(item, f"{name}/{number}", parameter) for number, item in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if type(value) is dict:
            return {"dict": [self._encode_item(key, item, name, parameter) for key, item in value.items()]}
        raise UnsavableValue(
            f"{name} has the type {type(value).__name__}. "
            "Use tensors, numbers, strings, and lists, tuples or dicts of them."
        )

    def _encode_item(self, key: Any, value: Any, name: str, parameter: Tensor | None) -> list[Any]:
        if type(key) not in (str, int):
            raise UnsavableValue(
                f"{name} has a {type(key).__name__} as a key. Keep a parameter's state in `self.state[parameter]`, "
                "and use strings or integers as other keys."
            )
        return [key, self.encode(value, f"{name}/{key}", parameter)]

    def _encode_tensor(self, tensor: Tensor, name: str, parameter: Tensor | None) -> dict[str, Any]:
        values = local_shard(tensor)
        if isinstance(tensor, nn.Parameter):
            raise UnsavableValue(f"{name} is a Parameter. Keep a detached clone of it.")
        if type(values) is not Tensor or values.layout != torch.strided or values.dtype not in SAFETENSORS_DTYPES:
            raise UnsavableValue(
                f"{name} is a {type(values).__name__} with {values.dtype} and {values.layout}. "
                f"Use a dense torch.Tensor of {', '.join(map(dtype_name, SAFETENSORS_DTYPES))}."
            )
        if name in self.tensors:
            raise UnsavableValue(f"two of its tensors would both be named {name}. Give them different keys.")
        like_parameter = parameter is not None and _same_layout(tensor, parameter)
        if not like_parameter:
            self._check_replicated(tensor, name)
            self.replicated[name] = tensor
        self.tensors[name] = tensor
        return {
            "tensor": name,
            "dtype": dtype_name(tensor.dtype),
            "shape": list(tensor.shape),
            "like_parameter": like_parameter,
            "on_cpu": tensor.is_cpu,
        }

    def _check_replicated(self, tensor: Tensor, name: str) -> None:
        if self.sharded and tensor.numel() > 1:
            raise UnsavableValue(
                f"{name}, of shape {list(tensor.shape)}, is neither a scalar nor sharded like its parameter, so it "
                "cannot be resharded. Create it with torch.zeros_like(parameter), or train without sharding."
            )
        if isinstance(tensor, DTensor) and not all(placement.is_replicate() for placement in tensor.placements):
            raise UnsavableValue(f"{name} is a DTensor that is not reduced over the ranks. Keep its full_tensor().")


def _same_layout(tensor: Tensor, parameter: Tensor) -> bool:
    if tensor.shape != parameter.shape:
        return False
    if isinstance(tensor, DTensor) and isinstance(parameter, DTensor):
        return tensor.device_mesh == parameter.device_mesh and tensor.placements == parameter.placements
    return not isinstance(tensor, DTensor) and not isinstance(parameter, DTensor)


class ValueDecoder:
    """Rebuilds encoded values. Their tensors are only allocated: `read_tensors` fills them.

    `scalars` are examples of the optimizer's scalar tensors under the current layout, by name. They tell which are
    DTensors, as a checkpoint from another layout cannot.
    """

    def __init__(self, device: torch.device, scalars: Mapping[str, Tensor]) -> None:
        self.device = device
        self.scalars = scalars
        self._tensors: dict[str, Tensor] = {}  # by their names in the checkpoint
        self._unread: dict[str, Tensor] = {}

    def decode(self, encoded: Any, name: str, parameter: Tensor | None = None) -> Any:
        """`name` and `parameter` are as for `ValueEncoder.encode`, under the current layout."""
        if isinstance(encoded, list):
            return [self.decode(item, f"{name}/{number}", parameter) for number, item in enumerate(encoded)]
        if not isinstance(encoded, dict):
            return encoded
        if "tuple" in encoded:
            return tuple(self.decode(encoded["tuple"], name, parameter))
        if "dict" in encoded:
            return {key: self.decode(item, f"{name}/{key}", parameter) for key, item in encoded["dict"]}
        stored_name = encoded["tensor"]
        if stored_name not in self._tensors:
            tensor = self._allocate(encoded, name, parameter)
            self._tensors[stored_name] = tensor
            if tensor.numel() > 0:  # an empty tensor has no shard, so it is in no file
                self._unread[stored_name] = tensor
        return self._tensors[stored_name]

    def read_tensors(self, checkpoint: Checkpoint) -> None:
        """Fill the tensors that were allocated since the last call."""
        load_tensors(checkpoint, self._unread)
        self._unread = {}

    def _allocate(self, encoded: dict[str, Any], name: str, parameter: Tensor | None) -> Tensor:
        dtype = getattr(torch, encoded["dtype"])
        example = self.scalars.get(name)
        if example is not None and list(example.shape) == encoded["shape"]:
            return torch.zeros_like(example, dtype=dtype)
        if encoded["like_parameter"] and parameter is not None:
            return torch.zeros_like(parameter, dtype=dtype)
        return torch.zeros(encoded["shape"], dtype=dtype, device="cpu" if encoded["on_cpu"] else self.device)


def fingerprint(value: Any, _parents: tuple[int, ...] = ()) -> Any:
    """A snapshot of any value, which compares equal to a later snapshot unless the value has changed."""
    if isinstance(value, types.FunctionType):
        return id(value.__code__)  # the same for a lambda that each call of a constructor makes anew
    if id(value) in _parents or isinstance(value, _NOT_STATE):
        return id(value)
    parents = (*_parents, id(value))
    if isinstance(value, Tensor):
        data = local_shard(value).to_dense().cpu().contiguous().reshape(-1).view(torch.uint8)
        return (value.dtype, tuple(value.shape), checksum(data.numpy().tobytes()))
    if isinstance(value, torch.Generator):
        return fingerprint(value.get_state())
    if isinstance(value, np.ndarray):
        return (value.shape, checksum(value.tobytes()))
    if isinstance(value, np.random.Generator):
        return fingerprint(value.bit_generator.state)
    if isinstance(value, Mapping):
        return [(fingerprint(key, parents), fingerprint(item, parents)) for key, item in value.items()]
    if isinstance(value, list | tuple | set | deque):
        return [fingerprint(item, parents) for item in value]
    if hasattr(value, "__dict__"):
        return fingerprint(vars(value), parents)
    return repr(value)
