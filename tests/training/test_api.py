"""The Python interface, and a user's own callbacks and algorithms."""

import re
import warnings

import pytest

import dalsegno
from tests.harness import ROOT, Launch
from tests.hooks import stop_after

MINE = """
from composer import Algorithm, Callback, Event
from composer.loggers import LoggerDestination


class Count(Callback):
    def __init__(self, by):
        self.by, self.total = by, 0

    def batch_end(self, state, logger):
        self.total += self.by
        logger.log_metrics({"mine/total": self.total})

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Echo(LoggerDestination):
    def log_metrics(self, metrics, step=None):
        if "loss/eval" in metrics:
            print("heard", step, flush=True)


class Odd(Callback):
    def state_dict(self):
        return {"seen": {1}}


class NoGradient(Algorithm):
    def match(self, event, state):
        return event == Event.AFTER_TRAIN_BATCH

    def apply(self, event, state, logger):
        state.model.net.norm.weight.grad.zero_()
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    return tmp_path / "mine.py"


def test_own_callbacks_and_algorithms_run_from_yaml_and_resume(new_run, mine):
    counts = ", ".join(f"{name}: {{target: '{mine}:Count', args: {{by: {by}}}}}" for name, by in (("a", 1), ("b", 10)))
    run = new_run(f"callbacks.custom={{{counts}}}", f"algorithms={{frozen: {{target: '{mine}:NoGradient'}}}}")
    run.train(hooks=stop_after(3), code=75).train(f"callbacks.custom.echo.target={mine}:Echo")
    assert "heard 6" in run.output
    assert run.metrics("mine/total") == {step: 10 * step for step in range(1, 7)}
    assert (run.tensors()["model/norm.weight"] == 1).all() and (
        run.tensors()["model/blocks.0.ffn_norm.weight"] != 1
    ).all()


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("callbacks.custom.x.target={mine}:Count", "missing 1 required"),
        ("callbacks.custom.x.target={mine}:Odd", "only what JSON can"),
        ("algorithms.x.target={mine}:Odd", "is not a composer.Algorithm"),
        ("algorithms.x.target=composer.algorithms:EMA", "Use callbacks.averaging"),
    ],
)
def test_what_cannot_run_is_refused_before_the_run_is_touched(new_run, mine, setting, reason):
    run = new_run(setting.format(mine=mine)).train(code=2)
    assert reason in run.output and not run.folder.exists()


def program(config):
    for duration in ("4ba", "6ba"):
        trainer = dalsegno.build_trainer(
            dalsegno.load_config(config, [f"max_duration={duration}", "scheduler.name=constant"])
        )
        print("from", trainer.state.timestamp.batch.value, flush=True)
        trainer.fit()
        trainer.close()
    with pytest.raises(dalsegno.UserError, match="already finished"):
        dalsegno.build_trainer(dalsegno.load_config(config))


def test_a_program_trains_resumes_and_generates(new_run, reference):
    run = new_run()
    launch = Launch(run.root, program, (run.config,))
    launch.expect()
    assert re.findall(r"from (\d)", launch.output) == ["0", "4"]
    unbroken = reference("scheduler.name=constant")
    assert run.metrics("loss/train/total") == unbroken.metrics("loss/train/total")
    assert dalsegno.load_model(run.location).generate("the", 5) == dalsegno.load_model(unbroken.location).generate(
        "the", 5
    )


def fit_with_warnings(config, settings):
    warnings.resetwarnings()
    trainer = dalsegno.build_trainer(dalsegno.load_config(config, settings))
    trainer.fit()
    trainer.close()


def test_a_program_is_not_warned_of_an_average_that_has_nothing_to_show_yet(new_run):
    settings = ["eval_first=true", "callbacks.averaging.slow={method: mean}"]
    run = new_run()
    launch = Launch(run.root, fit_with_warnings, (run.config, settings))
    launch.expect()
    assert "No batches" not in launch.output and run.metrics("loss/eval")


def test_the_docs_name_the_whole_interface():
    page = (ROOT / "docs/python.md").read_text()
    assert all(f"`{name}" in page and getattr(dalsegno, name) for name in dalsegno.__all__)
