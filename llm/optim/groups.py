"""Sort a model's parameters by role into optimizer groups, each with its learning rate and weight decay."""

import fnmatch
from typing import Any, NamedTuple

from torch import nn

from llm.config.optim import GroupConfig, OptimizerConfig, ParameterRole
from llm.errors import UserError
from llm.model.conditioning import Modulation
from llm.model.feed_forwards.moe import Experts
from llm.model.feed_forwards.router import Router
from llm.model.sublayer import Sublayer


class ParameterInfo(NamedTuple):
    """A parameter with its role and, if that is `hidden`, the shape that Muon sees."""

    name: str
    parameter: nn.Parameter
    role: ParameterRole
    matrix_rows: int = 0  # of each matrix: a hidden parameter may be a stack of them
    transposed: bool = False  # whether it is stored as inputs x outputs


def describe_parameters(net: nn.Module) -> list[ParameterInfo]:
    """All of the model's parameters, in the model's order."""
    infos = []
    for name, parameter in net.named_parameters():
        module_name, _, _ = name.rpartition(".")
        infos.append(_describe(name, parameter, net.get_submodule(module_name)))
    return infos


def _describe(name: str, parameter: nn.Parameter, module: nn.Module) -> ParameterInfo:
    if parameter.ndim < 2:
        return ParameterInfo(name, parameter, "vector")
    if isinstance(module, Modulation) or name.startswith("time."):
        return ParameterInfo(name, parameter, "conditioning")
    if name.startswith("output."):
        return ParameterInfo(name, parameter, "output")
    if not name.startswith("blocks."):
        return ParameterInfo(name, parameter, "embedding")
    if isinstance(module, Router):
        return ParameterInfo(name, parameter, "router")
    if isinstance(module, Experts):
        return ParameterInfo(name, parameter, "hidden", matrix_rows=module.size, transposed=name.endswith(".down"))
    if isinstance(module, nn.Embedding):
        return ParameterInfo(name, parameter, "embedding")
    matrix_rows = module.matrix_rows(parameter) if isinstance(module, Sublayer) else parameter.shape[0]
    if parameter.ndim > 2 or matrix_rows is None:  # such as a convolution's kernel
        return ParameterInfo(name, parameter, "filter")
    return ParameterInfo(name, parameter, "hidden", matrix_rows=matrix_rows)


def parameter_groups(config: OptimizerConfig, net: nn.Module) -> list[dict[str, Any]]:
    """The optimizer's `param_groups`, which have every parameter exactly once, and a `role` each.

    The first group has hidden matrices, and its learning rate is the one that is logged. For a user's optimizer, a
    group lacks the `lr` or `weight_decay` that the config leaves to the class.
    """
    infos = sorted(describe_parameters(net), key=lambda info: info.role != "hidden")
    settings = {info.name: _default_settings(config, info.role) for info in infos}
    for group_name, group_config in config.groups.items():
        if group_config is None:
            continue
        overrides = group_config.model_dump(exclude={"pattern"}, exclude_none=True)
        for info in _matching_parameters(group_name, group_config, infos):
            settings[info.name].update(overrides)

    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for info in infos:
        group_settings = settings[info.name]
        # A fused update takes one mesh at a time, and tensor or expert parallelism puts some parameters on another.
        mesh = getattr(info.parameter, "device_mesh", None)
        key = (group_settings.get("lr"), group_settings.get("weight_decay"), info.role, mesh)
        if key not in groups:
            groups[key] = {**group_settings, "role": info.role, "params": []}
        groups[key]["params"].append(info.parameter)
    return list(groups.values())


def _default_settings(config: OptimizerConfig, role: ParameterRole) -> dict[str, float]:
    """The learning rate and weight decay of a parameter that no entry of `optimizer.groups` matches."""
    settings = {"lr": config.lr, "weight_decay": config.weight_decay}
    if config.name == "muon" and role != "hidden":
        settings["lr"] = config.lr_of_adamw
    if role == "vector":
        settings["weight_decay"] = 0.0
    return {key: value for key, value in settings.items() if value is not None}


def _matching_parameters(group_name: str, config: GroupConfig, infos: list[ParameterInfo]) -> list[ParameterInfo]:
    """The parameters that match a group's pattern or, if it has none, whose role is its name."""
    if config.pattern:
        matches = [info for info in infos if fnmatch.fnmatchcase(info.name, config.pattern)]
    else:
        matches = [info for info in infos if info.role == group_name]
    if not matches:
        roles = dict.fromkeys(info.role for info in infos)
        raise UserError(
            f"optimizer.groups.{group_name} matches no parameter. Correct it, or set it to null. This model has the "
            f"roles {', '.join(roles)}, and names such as {infos[0].name}."
        )
    return matches
