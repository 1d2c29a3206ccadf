"""The optimizer for a network."""

import torch
from torch import nn

from llm.config.optim import OptimizerConfig
from llm.optim.groups import describe_parameters, parameter_groups
from llm.optim.muon import Muon
from llm.optim.schedule_free import ScheduleFree
from llm.parallel.mesh import ParallelDims


def build_optimizer(
    config: OptimizerConfig, net: nn.Module, parallel_dims: ParallelDims | None = None
) -> torch.optim.Optimizer:
    groups = parameter_groups(config, net)
    if config.name == "muon":
        return Muon(groups, config, describe_parameters(net), parallel_dims)
    if config.name == "schedule_free":
        return ScheduleFree(groups, config.betas, config.eps)
    if config.name == "sgd":
        return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
