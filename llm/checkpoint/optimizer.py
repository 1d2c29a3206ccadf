"""Saving and restoring an optimizer's state, under any parallel layout.

Settings such as the learning rate are not state: they always come from the config. The built-in optimizers keep
only tensors. Any other optimizer also gets an `optimizer.json`, which has the structure of its state, its plain
values, and whatever it has changed in its `param_groups` and attributes.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from llm.checkpoint.optimizer_values import UnsavableValue, ValueDecoder, ValueEncoder, fingerprint
from llm.checkpoint.reader import Checkpoint
from llm.checkpoint.tensors import load_tensors
from llm.errors import UserError, check_version
from llm.optim.muon import Muon
from llm.optim.schedule_free import ScheduleFree
from llm.parallel.fsdp import reshard

OPTIMIZER_FILE = "optimizer.json"
OPTIMIZER_VERSION = 1
_BUILT_IN = (torch.optim.AdamW, torch.optim.SGD, Muon, ScheduleFree)
_NOT_GROUP_STATE = ("params", "lr", "initial_lr")  # the scheduler sets the learning rate anew at every step
# Stored separately, or set by torch and its schedulers.
_NOT_ATTRIBUTE_STATE = ("state", "param_groups", "step", "_opt_called", "_warned_capturable_if_run_uncaptured")


class _Changes(NamedTuple):
    """What an optimizer has changed in a parameter group, or in its attributes, since it was built."""

    changed: dict[str, Any]
    removed: list[str]

    def apply(self, values: dict[str, Any]) -> None:
        values.update(self.changed)
        for key in self.removed:
            values.pop(key, None)


class OptimizerState:
    """An optimizer's state, as checkpoints store it.

    Create it before the optimizer's first step. What differs later from that moment's `param_groups` and attributes
    is state, and the rest is settings.
    """

    def __init__(self, net: nn.Module, optimizer: Optimizer) -> None:
        self.net = net
        self.optimizer = optimizer
        self.is_built_in = type(optimizer) in _BUILT_IN
        self.example_scalars: dict[str, Tensor] = {}  # see `ValueDecoder`; set by `check_optimizer_state`
        if not self.is_built_in:
            self._initial_groups = [_fingerprints(_group_values(group)) for group in optimizer.param_groups]
            self._initial_attributes = _fingerprints(_attributes(optimizer))

    def replace_optimizer(self, optimizer: Optimizer) -> None:
        """Follow another new instance of the optimizer from now on. Neither may have taken a step."""
        self.keep_differences_from(OptimizerState(self.net, optimizer))
        self.optimizer = optimizer

    def keep_differences_from(self, other: "OptimizerState") -> None:
        """Treat as state whatever the constructor set differently in another instance, such as a copy of the weights.

        A resumed run could not get such a value back by calling the constructor again.
        """
        if self.is_built_in:
            return
        learning_rates = [group.get("lr") for group in self.optimizer.param_groups]
        if learning_rates != [group.get("lr") for group in other.optimizer.param_groups]:
            raise self.refusal("its constructor does not always make the same groups and learning rates.")
        self._initial_attributes = _common_items(self._initial_attributes, other._initial_attributes)
        self._initial_groups = list(map(_common_items, self._initial_groups, other._initial_groups))

    def tensors(self) -> dict[str, Tensor]:
        """The state's tensors, by their names in a checkpoint."""
        if self.is_built_in:
            return built_in_tensors(self.net, self.optimizer)
        _, encoder = self.encode()
        return encoder.tensors

    def small_files(self) -> dict[str, bytes]:
        """The rest of the state, as files of a checkpoint."""
        if self.is_built_in:
            return {}
        document, _ = self.encode()
        return {OPTIMIZER_FILE: json.dumps(document).encode()}

    def load(self, checkpoint: Checkpoint) -> None:
        """Replace the state with the checkpoint's. That says what to allocate, so no step is taken to create it."""
        reshard(self.net)
        if checkpoint.has(OPTIMIZER_FILE):
            self._load_document(checkpoint)
        else:
            _load_built_in(self.net, self.optimizer, checkpoint)

    def encode(self) -> tuple[dict[str, Any], ValueEncoder]:
        """The content of `optimizer.json`, and the encoder that has collected the tensors."""
        reshard(self.net)
        names = {parameter: name for name, parameter in self.net.named_parameters()}
        encoder = ValueEncoder(sharded=any(isinstance(parameter, DTensor) for parameter in names))
        attributes = _attributes(self.optimizer)
        try:
            document = {
                "version": OPTIMIZER_VERSION,
                **self._encode_state(encoder, names),
                "param_groups": self._encode_groups(encoder, names),
                "attributes": _encode_changes(encoder, attributes, self._initial_attributes, "optimizer/attributes"),
            }
        except UnsavableValue as error:
            raise self.refusal(str(error)) from None
        return document, encoder

    def refusal(self, reason: str) -> UserError:
        return UserError(
            f"Checkpoints cannot keep the state of the optimizer {type(self.optimizer).__name__}: {reason}"
        )

    def _encode_state(self, encoder: ValueEncoder, names: Mapping[Any, str]) -> dict[str, Any]:
        """Encode `optimizer.state`. Some optimizers keep global values there too, under string keys."""
        per_parameter = {}
        for parameter, name in names.items():
            if parameter in self.optimizer.state:
                per_parameter[name] = encoder.encode(self.optimizer.state[parameter], f"optimizer/{name}", parameter)
        global_state = {key: value for key, value in self.optimizer.state.items() if key not in names}
        return {"state": per_parameter, "global_state": encoder.encode(global_state, "optimizer/state")}

    def _encode_groups(self, encoder: ValueEncoder, names: Mapping[Any, str]) -> list[dict[str, Any]]:
        """Each group is stored with its parameters' names, because another layout groups them differently."""
        if len(self.optimizer.param_groups) != len(self._initial_groups):
            raise UnsavableValue("the number of its param_groups has changed. Create them all in its constructor.")
        groups = []
        for number, group in enumerate(self.optimizer.param_groups):
            path = f"optimizer/param_groups/{number}"
            if any(parameter not in names for parameter in group["params"]):
                raise UnsavableValue(f"{path} has a tensor that is not a parameter of the model. Keep it in `state`.")
            changes = _encode_changes(encoder, _group_values(group), self._initial_groups[number], path)
            groups.append({"parameters": [names[parameter] for parameter in group["params"]], **changes})
        return groups

    def _load_document(self, checkpoint: Checkpoint) -> None:
        """Read everything before changing anything, so that a damaged checkpoint leaves no trace in the optimizer."""
        document = json.loads(checkpoint.read(OPTIMIZER_FILE))
        check_version(checkpoint.id.file(OPTIMIZER_FILE), document["version"], OPTIMIZER_VERSION)
        decoder = self._new_decoder()
        state = decoder.decode(document["global_state"], "optimizer/state")
        for name, encoded in document["state"].items():
            parameter = self.net.get_parameter(name)
            state[parameter] = decoder.decode(encoded, f"optimizer/{name}", parameter)
        attributes = _decode_changes(decoder, document["attributes"], "optimizer/attributes")
        decoder.read_tensors(checkpoint)
        group_changes = self._read_groups(document["param_groups"], decoder, checkpoint)

        self.optimizer.state.clear()
        self.optimizer.state.update(state)
        attributes.apply(vars(self.optimizer))
        for group, changes in zip(self.optimizer.param_groups, group_changes, strict=True):
            changes.apply(group)

    def _read_groups(
        self, stored_groups: list[dict[str, Any]], shared_decoder: ValueDecoder, checkpoint: Checkpoint
    ) -> list[_Changes]:
        """For each current group, the changes of the stored groups that its parameters were in."""
        names = {parameter: name for name, parameter in self.net.named_parameters()}
        already_decoded = []
        group_changes = []
        for number, group in enumerate(self.optimizer.param_groups):
            group_names = {names[parameter] for parameter in group["params"]}
            candidates = []
            for stored in stored_groups:
                if group_names.isdisjoint(stored["parameters"]):
                    continue
                # If a stored group is now split, each further part gets its own copies of the tensors.
                decoder = self._new_decoder() if stored in already_decoded else shared_decoder
                already_decoded.append(stored)
                candidates.append(_decode_changes(decoder, stored, f"optimizer/param_groups/{number}"))
                decoder.read_tensors(checkpoint)
            if any(fingerprint(candidate) != fingerprint(candidates[0]) for candidate in candidates):
                raise self.refusal(
                    f"this run merges parameter groups, such as that of {min(group_names)}, in which it has kept "
                    "different values. Resume with the checkpoint's parallelism and optimizer.groups."
                )
            group_changes.append(candidates[0] if candidates else _Changes({}, []))
        return group_changes

    def _new_decoder(self) -> ValueDecoder:
        return ValueDecoder(next(self.net.parameters()).device, self.example_scalars)


def _group_values(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _NOT_GROUP_STATE}


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    """The optimizer's attributes, except torch's. Those that start with `_optimizer_` are its hooks."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name not in _NOT_ATTRIBUTE_STATE and not name.startswith("_optimizer_")
    }


def _fingerprints(values: dict[str, Any]) -> dict[str, Any]:
    return {key: fingerprint(value) for key, value in values.items()}


def _common_items(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in first.items() if key in second and second[key] == value}


def _encode_changes(encoder: ValueEncoder, values: dict[str, Any], initial: dict[str, Any], path: str) -> dict:
    """Encode the values that no longer match their `initial` fingerprints, and list the keys that are gone."""
    changed = {key: value for key, value in values.items() if key not in initial or fingerprint(value) != initial[key]}
    return {"changed": encoder.encode(changed, path), "removed": [key for key in initial if key not in values]}


def _decode_changes(decoder: ValueDecoder, encoded: dict[str, Any], path: str) -> _Changes:
    return _Changes(decoder.decode(encoded["changed"], path), encoded["removed"])


def built_in_tensors(net: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """The whole state of a built-in optimizer, by its names in a checkpoint."""
    reshard(net)
    tensors = {}
    for name, parameter in net.named_parameters():
        state = dict(optimizer.state.get(parameter, {}))
        if isinstance(optimizer, ScheduleFree):
            state |= optimizer.extra_state(parameter)
        for key, value in state.items():
            if value is not None:  # SGD's placeholder for a momentum buffer
                tensors[f"optimizer/{name}/{key}"] = value
    return tensors


def _load_built_in(net: nn.Module, optimizer: Optimizer, checkpoint: Checkpoint) -> None:
    optimizer.state.clear()
    parameters = dict(net.named_parameters())
    tensors = {}
    for stored_name, entry in checkpoint.index.items():
        if not stored_name.startswith("optimizer/"):
            continue
        _, name, key = stored_name.split("/")
        parameter = parameters[name]
        dtype = getattr(torch, entry["dtype"])
        if entry["shape"] == list(parameter.shape):
            tensor = torch.zeros_like(parameter, dtype=dtype)
        else:
            tensor = torch.zeros(entry["shape"], dtype=dtype, device=parameter.device)
        optimizer.state[parameter][key] = tensor
        tensors[stored_name] = tensor
    load_tensors(checkpoint, tensors)
    if isinstance(optimizer, ScheduleFree):
        optimizer.restore_extra_state()
