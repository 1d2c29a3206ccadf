"""The start-up check that checkpoints can keep all of an optimizer's state."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from llm.checkpoint.optimizer import OptimizerState
from llm.checkpoint.optimizer_values import fingerprint
from llm.errors import UserError
from llm.parallel.ranks import Ranks
from llm.parallel.shards import local_shard, shard_offsets
from llm.seeds import derive_seed

TRIAL_STEPS = 2  # some optimizers only initialize in their first


def check_optimizer_state(
    net: nn.Module, optimizer: Optimizer, build_another: Callable[[], Optimizer], ranks: Ranks
) -> OptimizerState:
    """Refuse an optimizer whose state cannot be saved or resharded, and return the object that saves and loads it.

    Optimizers create their state lazily, so a second one from `build_another` takes trial steps on random weights
    and gradients. That overwrites the parameters: call this on all ranks, before they are initialized or loaded.
    The built-in optimizers need no trial.
    """
    state = OptimizerState(net, optimizer)
    if state.is_built_in:
        return state
    fill_with_random_weights(net, "trial")
    trial = OptimizerState(net, build_another())
    ranks.on_every_rank(lambda: state.keep_differences_from(trial))
    trial.keep_differences_from(state)
    ranks.on_every_rank(lambda: _take_trial_steps(net, trial.optimizer))
    _check_same_on_all_ranks(trial, ranks.on_every_rank(lambda: _replicated_values(trial)))
    _, encoder = trial.encode()
    state.example_scalars = {name: tensor for name, tensor in encoder.replicated.items() if tensor.numel() == 1}
    return state


def fill_with_random_weights(net: nn.Module, seed: str) -> None:
    """Give the parameters stand-in values, for an optimizer whose constructor or step reads them."""
    for name, parameter in net.named_parameters():
        _fill_randomly(parameter, seed, name)


def _fill_randomly(tensor: Tensor, *seed_parts: object) -> None:
    """As in training, different shards get different values, and replicas of a shard get the same."""
    shard = local_shard(tensor)
    generator = torch.Generator().manual_seed(derive_seed(*seed_parts, shard_offsets(tensor)))
    shard.copy_(0.02 * torch.randn(shard.shape, generator=generator))


def _take_trial_steps(net: nn.Module, optimizer: Optimizer) -> None:
    closure_calls = 0

    def closure() -> Tensor:
        nonlocal closure_calls
        closure_calls += 1
        for name, parameter in net.named_parameters():
            if parameter.requires_grad:
                parameter.grad = torch.zeros_like(parameter)
                _fill_randomly(parameter.grad, name, closure_calls)
        return torch.tensor(1.0)

    class_name = type(optimizer).__name__
    try:
        for _ in range(TRIAL_STEPS):
            optimizer.step(closure=closure)  # type: ignore[arg-type]
    except Exception as error:
        raise UserError(f"The optimizer {class_name} failed a trial step: {type(error).__name__}: {error}") from None
    finally:
        net.zero_grad(set_to_none=True)
    if closure_calls < TRIAL_STEPS:
        raise UserError(
            f"The optimizer {class_name} would train nothing. Its step() must call `closure`, "
            "in which Composer runs the forward and backward passes."
        )


def _replicated_values(trial: OptimizerState) -> dict[str, Any]:
    """All of the state that a checkpoint takes from one rank only, in a form that ranks can compare."""
    document, encoder = trial.encode()
    for name, tensor in encoder.tensors.items():
        if not local_shard(tensor).isfinite().all():
            raise trial.refusal(f"{name} is not finite, and such a tensor is never saved. Use a Python float.")
    values = dict(encoder.replicated)
    values |= {f"optimizer/{name}": state for name, state in document.pop("state").items()}
    values |= {f"optimizer/{section}": content for section, content in document.items()}
    return {name: fingerprint(value) for name, value in values.items()}


def _check_same_on_all_ranks(trial: OptimizerState, values_by_rank: list[dict[str, Any]]) -> None:
    first = values_by_rank[0]
    for rank, values in enumerate(values_by_rank):
        for name in first | values:
            if first.get(name) != values.get(name):
                raise trial.refusal(
                    f"a value in {name} differs between ranks 0 and {rank}, so it cannot be resharded. "
                    "Compute it from whole tensors, not from a rank's shard."
                )
