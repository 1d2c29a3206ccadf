"""The tensors of a training run, by names that do not depend on the layout."""

import torch
from torch import Tensor, nn

from llm.checkpoint.reader import Checkpoint
from llm.checkpoint.tensors import read_into
from llm.errors import UserError
from llm.optim.averages import Average, Weights
from llm.optim.schedule_free import ScheduleFree
from llm.parallel.plan import reshard


def model_tensors(net: nn.Module) -> dict[str, Tensor]:
    reshard(net)
    return {f"model/{name}": tensor for name, tensor in [*net.named_parameters(), *net.named_buffers()]}


def optimizer_tensors(net: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Only what the optimizer has learned. Its settings always come from the config."""
    reshard(net)
    return {
        f"optimizer/{name}/{key}": value
        for name, parameter in net.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
        if isinstance(value, Tensor)
    }


def training_tensors(weights: Weights) -> dict[str, Tensor]:
    """All that a checkpoint holds. `model/` is always what should be evaluated."""
    net, optimizer, live = weights.net, weights.optimizer, dict(weights.live())
    tensors = model_tensors(net) | {f"model/{name}": value for name, value in live.items()}
    tensors |= optimizer_tensors(net, optimizer) | _average_tensors(weights.averages)
    if isinstance(optimizer, ScheduleFree):
        for name, parameter in net.named_parameters():
            tensors |= {f"optimizer/{name}/{key}": own for key, own in optimizer.outside_state(parameter).items()}
    return tensors


def _average_tensors(averages: dict[str, Average]) -> dict[str, Tensor]:
    return {f"average/{key}/{name}": value for key, own in averages.items() for name, value in own.values.items()}


def stored_averages(checkpoint: Checkpoint) -> list[str]:
    return sorted({name.split("/")[1] for name in checkpoint.index if name.startswith("average/")})


def stored_shapes(checkpoint: Checkpoint) -> dict[str, list[int]]:
    """Of the model's parameters and buffers."""
    index = checkpoint.index
    return {name.removeprefix("model/"): entry["shape"] for name, entry in index.items() if name.startswith("model/")}


def read_weights(checkpoint: Checkpoint, tensors: dict[str, Tensor], average: str | None = None) -> None:
    """Fill tensors that have the model's names. An average has no buffers, so those are the live ones."""
    if average is not None and average not in (found := stored_averages(checkpoint)):
        has = f"It has {', '.join(found)}." if found else "It has none; callbacks.averaging keeps them."
        raise UserError(f"The checkpoint of step {checkpoint.id.step} has no average {average!r}. {has}")

    def stored(name: str) -> str:
        averaged = f"average/{average}/{name}"
        return averaged if average is not None and averaged in checkpoint.index else f"model/{name}"

    _read(checkpoint, {stored(name): tensor for name, tensor in tensors.items()})


def _read(checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> None:
    index = checkpoint.index
    for name, tensor in tensors.items():
        if index.get(name, {}).get("shape") != list(tensor.shape):
            stored = f"the shape {index[name]['shape']}" if name in index else "no such tensor"
            raise UserError(f"{name} has the shape {list(tensor.shape)}, and the checkpoint has {stored}.")
    if tensors:
        read_into(tensors, index, checkpoint.fetch)


def load_averages(weights: Weights, checkpoint: Checkpoint) -> None:
    stored = stored_averages(checkpoint)
    for name, average in weights.averages.items():
        average.values = {}
        if name in stored:
            weights.begin(average)
    _read(checkpoint, _average_tensors(weights.averages))


def load_optimizer(net: nn.Module, optimizer: torch.optim.Optimizer, checkpoint: Checkpoint) -> None:
    """The checkpoint's index says what to allocate, so no step has to be taken to create the state."""
    optimizer.state.clear()
    parameters = dict(net.named_parameters())
    for stored, entry in checkpoint.index.items():
        if stored.startswith("optimizer/"):
            _, name, key = stored.split("/")
            parameter, dtype = parameters[name], getattr(torch, entry["dtype"])
            if entry["shape"] == list(parameter.shape):
                optimizer.state[parameter][key] = torch.zeros_like(parameter, dtype=dtype)
            else:
                optimizer.state[parameter][key] = torch.zeros(entry["shape"], dtype=dtype, device=parameter.device)
    _read(checkpoint, optimizer_tensors(net, optimizer))
    if isinstance(optimizer, ScheduleFree):
        optimizer.take_outside_state()
