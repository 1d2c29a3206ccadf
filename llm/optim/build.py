"""The optimizer for a network."""

import torch
from torch import nn

from llm.config.optim import OptimizerConfig


def build_optimizer(config: OptimizerConfig, net: nn.Module) -> torch.optim.Optimizer:
    # A fused update takes one mesh at a time, and under expert parallelism the experts have their own.
    alike: dict[tuple[bool, object], list[nn.Parameter]] = {}
    for parameter in net.parameters():
        alike.setdefault((parameter.ndim > 1, getattr(parameter, "device_mesh", None)), []).append(parameter)
    groups = [{"params": own, "weight_decay": config.weight_decay * matrix} for (matrix, _), own in alike.items()]
    if config.name == "sgd":
        return torch.optim.SGD(groups, lr=config.lr, momentum=config.momentum)
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)
