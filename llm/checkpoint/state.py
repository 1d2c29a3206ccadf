"""The tensors of a training run, by names that do not depend on the layout."""

import torch
from torch import Tensor, nn

from llm.checkpoint.reader import Checkpoint
from llm.errors import UserError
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


def load_weights(net: nn.Module, checkpoint: Checkpoint) -> None:
    tensors = model_tensors(net)
    if unplaced := [name for name in checkpoint.index if name.startswith("model/") and name not in tensors]:
        raise UserError(
            f"The checkpoint has {unplaced[0]}, and this model has no place for it. Is the objective the same?"
        )
    checkpoint.read_into(tensors)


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
    checkpoint.read_into(optimizer_tensors(net, optimizer))
