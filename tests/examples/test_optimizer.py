"""A user's own optimizer, with the one in examples/."""

import shutil

import numpy as np
import pytest
import torch

import dalsegno
from dalsegno import UserError
from examples.optimizer import Lion
from llm.config.optim import CustomOptimizerConfig
from llm.optim.build import build_optimizer
from tests.harness import FSDP, ROOT, assert_close, assert_identical
from tests.hooks import stop_after
from tests.model.nets import build, close

EXAMPLE = dalsegno.load_config(ROOT / "examples/optimizer.yaml").optimizer
LION = f"optimizer={EXAMPLE.model_copy(update={'target': str(ROOT / EXAMPLE.target)}).model_dump_json()}"


def test_lion_takes_two_steps_as_worked_by_hand():
    weight = torch.nn.Parameter(torch.tensor([1.0, 1.0]))
    optimizer = Lion([weight], lr=0.1, betas=(0.5, 0.75), weight_decay=1.0)
    # After the first step the momentum is [1, 1], which outweighs -0.9 but not -1.1.
    for grad in ([4.0, 4.0], [-0.9, -1.1]):
        weight.grad = torch.tensor(grad)
        optimizer.step()
    close(weight.detach(), torch.tensor([0.8 * 0.9 - 0.1, 0.8 * 0.9 + 0.1]))


def test_two_sharded_ranks_match_one_and_the_model_generates(new_run, reference):
    run = new_run(LION, FSDP).train(ranks=2)
    assert_close(run, reference(LION))
    assert list(run.metrics("lr").values()) == pytest.approx([5e-4, 1e-3, 1e-3, 7.75e-4, 5.5e-4, 3.25e-4])
    assert "Lion at 0.001" in run.output
    assert dalsegno.load_model(run.location, "cpu").generate("the", 4, temperature=0).startswith("the")


def test_it_resumes_bitwise_from_a_moved_file_and_not_with_another_class(new_run, reference, tmp_path):
    run = new_run(LION).train(hooks=stop_after(3), code=75)
    run.train("optimizer.target=torch.optim:RMSprop", code=2)
    assert "optimizer.target: " in run.output and "does not fit this run" in run.output
    moved = shutil.copy(ROOT / "examples/optimizer.py", tmp_path / "moved.py")
    assert_identical(run.train(f"optimizer.target={moved}:Lion"), reference(LION))


class Anchored(torch.optim.SGD):
    """Copies the weights in its constructor, and pulls them back towards that copy."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, lr=lr)
        self.weights = [parameter for group in self.param_groups for parameter in group["params"]]
        self.anchors = [weight.detach().clone() for weight in self.weights]
        self.pull = lambda weight, anchor: weight.detach().lerp_(anchor, 0.5)

    def step(self, closure=None):
        loss = super().step(closure)
        for weight, anchor in zip(self.weights, self.anchors, strict=True):
            self.pull(weight, anchor)
        return loss


def test_a_constructor_sees_the_initial_weights_and_its_copy_survives_a_resume(new_run):
    anchored = f"optimizer={{target: '{__name__}:Anchored'}}"
    unbroken = new_run(anchored).train()
    assert_identical(new_run(anchored).train(hooks=stop_after(3), code=75).train(), unbroken)
    # The five norm weights start at 1, unlike the random weights of the trial steps.
    anchors = [value for name, value in unbroken.tensors().items() if "/anchors/" in name]
    assert sum(np.all(anchor == 1) for anchor in anchors) == 5


def settings_by_role(**section):
    optimizer = build_optimizer(CustomOptimizerConfig(**section), build())
    return {group["role"]: (group["lr"], group["weight_decay"]) for group in optimizer.param_groups}


@pytest.mark.parametrize(
    ("section", "lr", "decay"),
    [
        ({}, 2e-3, 0),
        ({"lr": 0.5, "weight_decay": 0.2}, 0.5, 0.2),
        ({"args": {"lr": 0.5, "weight_decay": 0.2}}, 0.5, 0.2),
    ],
)
def test_settings_come_from_the_section_or_its_args_or_the_class(section, lr, decay):
    settings = settings_by_role(target="torch.optim:Adamax", groups={"embedding": {"lr": 0.7}}, **section)
    assert (settings["hidden"], settings["embedding"], settings["vector"]) == ((lr, decay), (0.7, decay), (lr, 0))


class FirstGroupOnly(torch.optim.SGD):
    def __init__(self, params):
        super().__init__(params[:1])


class NoLearningRate(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"target": "builtins:list"}, "is not a torch.optim.Optimizer"),
        ({"target": "torch.optim:RMSprop", "args": {"alhpa": 0.9}}, "alhpa"),
        ({"target": "torch.optim:Rprop", "weight_decay": 0.1}, "weight_decay"),
        ({"target": "torch.optim:Rprop", "groups": {"hidden": {"weight_decay": 0.1}}}, "none among its `defaults`"),
        ({"target": f"{__name__}:FirstGroupOnly"}, "each parameter in exactly one"),
        ({"target": f"{__name__}:NoLearningRate"}, "scheduler needs a number"),
    ],
)
def test_a_class_that_would_ignore_a_setting_is_refused(section, message):
    with pytest.raises(UserError, match=message):
        settings_by_role(**section)


def optimizer_section(source, *overrides):
    return dalsegno.load_config(source, overrides).optimizer.model_dump(exclude_defaults=True)


def test_another_class_starts_the_section_afresh_and_a_moved_file_does_not():
    example = ROOT / "examples/optimizer.yaml"
    rmsprop = {"target": "torch.optim:RMSprop", "args": {"lr": 0.5}}
    for source in ("tiny", example):
        assert optimizer_section(source, "optimizer.args.lr=0.5", "optimizer.target=torch.optim:RMSprop") == rmsprop
    assert optimizer_section(example, "optimizer.lr=0.5", "optimizer.name=sgd") == {"lr": 0.5}
    moved = optimizer_section(example, "optimizer.target=moved.py:Lion")
    assert moved == optimizer_section(example) | {"target": "moved.py:Lion"}
    assert dalsegno.load_config("tiny", ["optimizer={name: adamw}", "optimizer.name=sgd"]).optimizer.name == "sgd"


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ("{target: 'x.py:A', lr: 1, args: {lr: 1}}", "optimizer.lr: is also given as args.lr"),
        ("{target: 'x.py:A', momentum: 0.9}", "optimizer.momentum: .* go in optimizer.args"),
        ("{target: 'x.py:A', alpha: 0.9}", "optimizer.alpha: .* go in optimizer.args"),
        ("{target: 'x.py:A', name: adamw}", "optimizer.target: .* no optimizer.name"),
        ("{target: Lion}", "optimizer.target: is written"),
        ("{name: lion}", "not one of adamw, muon, schedule_free, sgd; for another class, set target"),
    ],
)
def test_mistakes_in_the_section_are_explained(section, message):
    with pytest.raises(UserError, match=message):
        dalsegno.load_config("tiny", [f"optimizer={section}"])
