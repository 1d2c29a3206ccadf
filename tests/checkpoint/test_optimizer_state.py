"""Checkpoints keep all the state of an optimizer that is not built in, or the optimizer is refused at start-up."""

import collections
import json

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.optimizer_check import check_optimizer_state
from llm.checkpoint.reader import find_checkpoints
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.saver import Saver
from llm.errors import UserError
from llm.parallel.ranks import Ranks
from llm.parallel.shards import local_shard
from tests.harness import FSDP, TENSOR, Launch, assert_close, assert_identical, train_rank
from tests.hooks import stop_after


class Hoarder(torch.optim.Optimizer):
    """SGD with momentum, whose update depends on every kind of state that a checkpoint must keep."""

    def __init__(self, groups, damping=1.0):
        super().__init__(groups, {"lr": 0.1, "damping": damping, "window": (1.0, 1.0), "fresh": True})
        self.calls = 0

    def step(self, closure):
        loss = closure()
        self.calls += 1
        self.state["total"] = self.state.get("total", 0) + 2
        for group in self.param_groups:
            group["window"] = (group["window"][1], 0.9 * group["window"][1])
            group["ticks"] = group.get("ticks", torch.tensor(0.0)) + 1
            scale = group["damping"] * group["window"][0] * (1 + 1 / group["ticks"].item())
            scale *= 1 + 1 / self.calls + 1 / self.state["total"]
            if group.pop("fresh", False):
                scale /= 2
            for parameter in group["params"]:
                self.update(parameter, self.state[parameter], 0.2 * group["lr"] * scale)
        return loss

    @torch.no_grad()
    def update(self, parameter, state, lr):
        if not state:
            state.update(step=0, momentum=torch.zeros_like(parameter), decay=parameter.new_ones(()), recent=[])
        state["step"] += 1
        state["decay"].mul_(0.9)  # a DTensor if the parameter is one
        assert isinstance(state["decay"], DTensor) == isinstance(parameter, DTensor)
        state["recent"] = [*state["recent"][-1:], parameter.grad.clone()]
        state["momentum"].mul_(0.5).add_(state["recent"][0]).add_(parameter.grad)
        parameter.sub_(state["momentum"] * state["decay"], alpha=lr / (1 + 1 / state["step"]))


def keeping(make_value):
    """An optimizer class that also keeps `make_value(parameter)` in each parameter's state."""

    class Keeper(Hoarder):
        def update(self, parameter, state, lr):
            super().update(parameter, state, lr)
            state["extra"] = make_value(parameter.detach())

    return Keeper


OPTIMIZERS = {
    "hoarder": Hoarder,
    "factored": keeping(lambda parameter: torch.zeros(3)),
    "shard_norm": keeping(lambda parameter: local_shard(parameter).norm().item()),
    "unreduced": keeping(lambda parameter: parameter.sum()),
}


def train_with(name, arguments, hooks):
    from dalsegno.training import train_state
    from llm.optim.groups import parameter_groups

    train_state.build_optimizer = lambda config, net, layout: OPTIMIZERS[name](parameter_groups(config, net))
    train_rank(arguments, hooks)


def train(run, *overrides, optimizer="hoarder", hooks=(), ranks=1, code=0):
    run.launch = Launch(run.root, train_with, (optimizer, [str(run.config), *overrides], list(hooks)), ranks=ranks)
    run.launch.expect(code)
    return run


def test_a_sharded_run_resumes_bitwise(new_run):
    resumed = train(new_run(), FSDP, ranks=2, hooks=stop_after(3), code=75)
    assert_identical(train(resumed, FSDP, ranks=2), train(new_run(), FSDP, ranks=2))


def test_state_follows_the_run_across_layouts(new_run):
    moved = train(new_run(), hooks=stop_after(2), code=75)
    train(moved, *TENSOR, ranks=2, hooks=stop_after(4), code=75)
    assert_close(train(moved), train(new_run()))
    document = json.loads(moved.files()["checkpoints/step-6/optimizer.a3.json"])
    assert document["attributes"]["changed"] == {"dict": [["calls", 6]]}


@pytest.mark.parametrize(
    ("optimizer", "reason"),
    [
        ("factored", "neither a scalar nor sharded like its parameter"),
        ("shard_norm", "differs between ranks 0 and 1"),
        ("unreduced", "not reduced over the ranks"),
    ],
)
def test_state_that_cannot_be_resharded_is_refused_before_step_one(new_run, optimizer, reason):
    run = train(new_run(), FSDP, optimizer=optimizer, ranks=2, code=2)
    assert reason in run.output and "step 1" not in run.output


class Training:
    """A small model and its optimizer, in this process."""

    def __init__(self, build):
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
        self.optimizer = build(list(self.net.parameters()))
        self.state = check_optimizer_state(self.net, self.optimizer, lambda: build(self.net.parameters()), Ranks())
        torch.manual_seed(0)
        for layer in self.net:
            layer.reset_parameters()

    def steps(self, count):
        def closure():
            self.net.zero_grad()
            loss = self.net(torch.arange(6.0).view(2, 3) / 6).square().mean()
            loss.backward()
            return loss

        for _ in range(count):
            self.optimizer.step(closure)
        return self

    def save(self, path):
        folder = RunFolder(str(path), Ranks(), 0)
        folder.read()
        folder.claim()
        saver = Saver(folder, CheckpointHistory(folder, Retention(1), []))
        saver.save(self.state.tensors(), self.state.small_files, Manifest(folder.run_id, folder.attempt, 1, {}))
        saver.finish(0)
        folder.release()
        return find_checkpoints(str(path))[0]


@pytest.mark.parametrize("name", ["Hoarder", "AdamW", "Adafactor", "Adagrad", "ASGD", "LBFGS", "NAdam", "Rprop"])
def test_an_optimizer_continues_bitwise(name, tmp_path):
    build = Hoarder if name == "Hoarder" else getattr(torch.optim, name)
    unbroken = Training(build).steps(2)
    checkpoint = unbroken.save(tmp_path)
    assert checkpoint.has("optimizer.json") == (name != "AdamW")
    resumed = Training(build)
    resumed.net.load_state_dict(unbroken.net.state_dict())
    resumed.state.load(checkpoint)
    torch.testing.assert_close(resumed.steps(3).net.state_dict(), unbroken.steps(3).net.state_dict(), rtol=0, atol=0)


def test_settings_come_from_the_config_and_changed_values_from_the_checkpoint(tmp_path):
    resumed = Training(lambda parameters: Hoarder(parameters, damping=0.5))
    resumed.state.load(Training(Hoarder).steps(1).save(tmp_path))
    group = resumed.optimizer.param_groups[0]
    assert group["damping"] == 0.5 and group["window"] == (1.0, 0.9) and "fresh" not in group


def test_groups_with_different_values_are_not_merged(tmp_path):
    split = Training(lambda parameters: Hoarder([{"params": [parameter]} for parameter in parameters])).steps(1)
    split.optimizer.param_groups[1]["ticks"] += 1
    with pytest.raises(UserError, match="merges parameter groups"):
        Training(Hoarder).state.load(split.save(tmp_path))


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups[0]["params"])

    def step(self, closure):
        return self.inner.step(closure)


class IgnoresClosure(Hoarder):
    def step(self, closure):
        return None


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (keeping(lambda parameter: collections.deque()), "0.weight/extra has the type deque"),
        (keeping(lambda parameter: parameter.to(torch.complex64)), "torch.complex64"),
        (keeping(lambda parameter: torch.tensor(torch.inf)), "extra is not finite"),
        (keeping(lambda parameter: 1 / 0), "failed a trial step: ZeroDivisionError"),
        (Wrapper, "attributes/inner has the type Adam"),
        (IgnoresClosure, "must call `closure`"),
    ],
)
def test_state_that_cannot_be_saved_is_refused(build, reason):
    with pytest.raises(UserError, match=reason):
        Training(build)
