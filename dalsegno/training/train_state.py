"""Build the optimizer and the weight averages for a model: together, all the tensors that a checkpoint holds."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from llm.checkpoint.optimizer import OptimizerState
from llm.checkpoint.optimizer_check import check_optimizer_state, fill_with_random_weights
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
    if optimizer_config.name == "custom":  # Its constructor may read the weights.
        fill_with_random_weights(model.net, "construction")
    optimizer = new_optimizer()
    optimizer_state = check_optimizer_state(model.net, optimizer, new_optimizer, parallel_dims.ranks)
    averages = {}
    for name, config in average_configs.items():
        averages[name] = WeightAverage(config, schedule.to_steps(config.start), schedule.every(config.period))
    return TrainState(model, optimizer, optimizer_state, EvalWeights(model.net, optimizer, averages))


def rebuild_custom_optimizer(train_state: TrainState, config: OptimizerConfig) -> TrainState:
    """Construct a user's optimizer again once a new run's weights have their values, since it may copy them.

    A resumed run needs no such step: its checkpoint has whatever the constructor took from the weights.
    """
    if config.name != "custom":
        return train_state
    net = train_state.model.net
    optimizer = build_optimizer(config, net)
    train_state.optimizer_state.replace_optimizer(optimizer)
    eval_weights = EvalWeights(net, optimizer, train_state.eval_weights.averages)
    return TrainState(train_state.model, optimizer, train_state.optimizer_state, eval_weights)
