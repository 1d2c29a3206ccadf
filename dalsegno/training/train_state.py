"""Build the optimizer and the weight averages for a model: together, all the tensors that a checkpoint holds."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.checkpoint.optimizer import OptimizerState
from llm.checkpoint.optimizer_check import check_optimizer_state
from llm.checkpoint.state import training_tensors
from llm.config.callbacks import AverageConfig
from llm.config.optim import OptimizerConfig
from llm.optim.averages import EvalWeights, WeightAverage
from llm.optim.build import build_optimizer
from llm.parallel.mesh import ParallelDims
from llm.schedule import Schedule
from llm.training.composer_model import LanguageModel


@dataclass(frozen=True)
class TrainState:
    """This rank's shards of the model, the optimizer and the weight averages."""

    model: LanguageModel
    optimizer: torch.optim.Optimizer
    optimizer_state: OptimizerState  # saves and loads the optimizer
    eval_weights: EvalWeights  # holds the averages

    def tensors(self) -> dict[str, Tensor]:
        """By their names in a checkpoint."""
        return training_tensors(self.eval_weights, self.optimizer_state)


def build_train_state(
    model: LanguageModel,
    optimizer_config: OptimizerConfig,
    average_configs: Mapping[str, AverageConfig],
    schedule: Schedule,
    parallel_dims: ParallelDims,
) -> TrainState:
    """The tensors have no values yet: `resume.py` gives them. An optimizer that cannot be saved is refused."""
    new_optimizer = functools.partial(build_optimizer, optimizer_config, model.net, parallel_dims)
    optimizer = new_optimizer()
    optimizer_state = check_optimizer_state(model.net, optimizer, new_optimizer, parallel_dims.ranks)
    averages = {}
    for name, config in average_configs.items():
        averages[name] = WeightAverage(config, schedule.to_steps(config.start), schedule.to_steps(config.period))
    return TrainState(model, optimizer, optimizer_state, EvalWeights(model.net, optimizer, averages))
