"""What each parameter is for, and the rate and decay that follow from that."""

import fnmatch
from typing import Any, NamedTuple

from torch import nn

from llm.config.optim import OptimizerConfig, Role
from llm.errors import UserError
from llm.model.conditioning import Modulation
from llm.model.feed_forwards.moe import Experts
from llm.model.feed_forwards.router import Router
from llm.model.mixers.spectral import Spectral


class ParameterInfo(NamedTuple):
    name: str
    parameter: nn.Parameter
    role: Role
    rows: int = 0  # of each matrix in a hidden parameter, which may be a stack of them
    transposed: bool = False  # stored as inputs x outputs


def describe_parameters(net: nn.Module) -> list[ParameterInfo]:
    return [_member(name, p, net.get_submodule(name.rpartition(".")[0])) for name, p in net.named_parameters()]


def _member(name: str, parameter: nn.Parameter, owner: nn.Module) -> ParameterInfo:
    if parameter.ndim < 2:
        return ParameterInfo(name, parameter, "vector")
    if isinstance(owner, Modulation) or name.startswith("time."):
        return ParameterInfo(name, parameter, "conditioning")
    if not name.startswith("blocks."):
        return ParameterInfo(name, parameter, "output" if name.startswith("output.") else "embedding")
    if isinstance(owner, Router):
        return ParameterInfo(name, parameter, "router")
    if isinstance(owner, Experts):
        return ParameterInfo(name, parameter, "hidden", owner.size, transposed=name.endswith(".down"))
    if isinstance(owner, Spectral) and owner.inputs is not None:
        return ParameterInfo(name, parameter, "filter")  # each channel's mix of the filters, which maps no hidden state
    return ParameterInfo(name, parameter, "hidden", parameter.shape[isinstance(owner, Spectral)])


def parameter_groups(config: OptimizerConfig, net: nn.Module) -> list[dict[str, Any]]:
    """Every parameter exactly once. The first group holds the hidden matrices, whose rate is the one logged."""
    everyone = sorted(describe_parameters(net), key=lambda member: member.role != "hidden")
    settings = {member.name: _defaults(config, member.role) for member in everyone}
    for key, group in config.groups.items():
        if group is None:
            continue
        chosen = [
            m for m in everyone if (fnmatch.fnmatchcase(m.name, group.pattern) if group.pattern else m.role == key)
        ]
        if not chosen:
            raise UserError(
                f"optimizer.groups.{key} matches no parameter. Correct it, or set it to null. This model has the roles "
                f"{', '.join(dict.fromkeys(m.role for m in everyone))}, and names such as {everyone[0].name}."
            )
        for member in chosen:
            settings[member.name] |= group.model_dump(exclude={"pattern"}, exclude_none=True)

    # A fused update takes one mesh at a time, and tensor or expert parallelism gives some parameters their own.
    alike: dict[tuple[Any, ...], dict[str, Any]] = {}
    for member in everyone:
        own = settings[member.name] | {"role": member.role}
        kind = *own.values(), getattr(member.parameter, "device_mesh", None)
        alike.setdefault(kind, own | {"params": []})["params"].append(member.parameter)
    return list(alike.values())


def _defaults(config: OptimizerConfig, role: Role) -> dict[str, Any]:
    lr = config.lr_of_adamw if config.name == "muon" and role != "hidden" else config.lr
    return {"lr": lr, "weight_decay": 0.0 if role == "vector" else config.weight_decay}
