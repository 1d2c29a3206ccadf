"""How soon the `tiny` recipe reaches the validation loss of a GPT-2 that AdamW trains for three minutes.

Times are the steps' wall time, data included. Start-up and validation are outside the clock for both.
"""

import contextlib
import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from composer import Logger, State, Trainer
from composer.loggers import LoggerDestination

import dalsegno
from benchmarks.common import note, parser
from benchmarks.curves import draw
from dalsegno import messages
from dalsegno.commands.printing import show

RATES, SEEDS = (1e-3, 2e-3, 4e-3, 8e-3), (17, 18, 19)
ADAMW = ("scheduler={name: cosine, t_warmup: 0.05dur}", "callbacks.averaging={}")
GPT2_BLOCKS = ("model.activation=gelu_tanh", "model.norm=layernorm", "model.bias=true", "model.qk_norm=false")
GPT2_ENDS = ("model.tie_embeddings=true", "model.embedding_norm=false", "model.init={residual: total_depth}")
ONE_RATE = "optimizer.groups={}"
# The recipe with one ingredient taken out. That of the average needs no run of its own.
WITHOUT = {
    "muon": ("optimizer.name=adamw", "optimizer.lr=3e-3", "optimizer.weight_decay=0", "scheduler.t_warmup=20ba"),
    "rope": ("model.positions=learned",),
    "qk_norm_and_relu2": GPT2_BLOCKS,
    "untied_zero_start_and_group_rates": (*GPT2_ENDS, ONE_RATE),
}
Point = dict[str, float]


class Finished(Exception):
    """The run has shown what it was to show."""


class Curve(LoggerDestination):
    """Validates when `due` says so, and ends the run when `done` does."""

    trainer: Trainer

    def __init__(self, due: Callable[["Curve"], bool], done: Callable[["Curve"], bool]) -> None:
        self.due, self.done, self.step, self.seconds = due, done, 0, 0.0
        self.points: list[Point] = []
        self.step_times: list[float] = []

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        if "time/step" in metrics:
            self.step, self.seconds = self.step + 1, self.seconds + metrics["time/step"]
            self.step_times.append(metrics["time/step"])
        if losses := [value for key, value in metrics.items() if key.startswith("loss/") and key.endswith("/eval")]:
            self.points.append({"step": self.step, "seconds": self.seconds, "loss": min(losses), "live": losses[0]})

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if self.due(self) or state.timestamp >= state.max_duration:
            self.trainer.eval()
        if self.done(self):
            raise Finished


def train(
    overrides: Sequence[str], due: Callable[[Curve], bool], done: Callable[[Curve], bool] = lambda _: False
) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        quiet = [f"save_folder={folder}", "save_interval=null", "eval_interval=null", "eval_first=false"]
        curve = Curve(due, done)
        curve.trainer = dalsegno.build_trainer(dalsegno.load_config("tiny", [*overrides, *quiet]), [curve])
        with contextlib.closing(curve.trainer), contextlib.suppress(Finished):
            curve.trainer.fit()
    return curve


def gpt2(rate: float, steps: int) -> list[str]:
    optimizer = f"optimizer={{name: adamw, lr: {rate}}}"
    rows = "global_train_batch_size=16"
    return [*GPT2_BLOCKS, *GPT2_ENDS, "model.positions=learned", *ADAMW, optimizer, rows, f"max_duration={steps}ba"]


def race_to(target: float, seed: int) -> Curve:
    def due(curve: Curve) -> bool:
        near = curve.points and curve.points[-1]["loss"] < target + 0.3
        return curve.step % (10 if near else 40) == 0

    note(f"tiny with seed {seed}")
    return train([f"seed={seed}"], due, lambda curve: bool(curve.points) and curve.points[-1]["loss"] <= target)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--seconds", type=float, default=180, help="how long the baseline trains")
    options.add_argument("--no-ablations", action="store_true")
    options.add_argument("--plot", type=Path, help="write the curves to this SVG file")
    arguments = options.parse_args()
    messages.configure_logging(quiet=True)

    trial = train(gpt2(RATES[0], 100), lambda _: False, lambda curve: curve.step == 30)
    steps, baselines = round(arguments.seconds / statistics.median(trial.step_times)), {}
    for rate in RATES:
        baselines[rate] = train(gpt2(rate, steps), lambda curve: curve.step % math.ceil(steps / 4) == 0).points
        note(f"GPT-2 at {rate:g}: {baselines[rate][-1]}")
    rate = min(RATES, key=lambda rate: baselines[rate][-1]["loss"])
    # The rates cost the same, so the median of their times is the least noisy figure for the best one.
    target, seconds = baselines[rate][-1]["loss"], statistics.median(own[-1]["seconds"] for own in baselines.values())

    ours = {seed: race_to(target, seed).points for seed in SEEDS}
    times = [own[-1]["seconds"] if own[-1]["loss"] <= target else math.inf for own in ours.values()]
    whole = ours[SEEDS[0]][-1]
    result: dict[str, Any] = {
        "speedup": seconds / statistics.median(times),
        "target_loss": target,
        "baseline": {"rate": rate, "steps": steps, "seconds": seconds},
        "baseline_by_rate": {f"{own:g}": points[-1] for own, points in baselines.items()},
        "tiny_by_seed": {str(seed): points[-1] for seed, points in ours.items()},
        "without": {"averaging": whole | {"loss": whole["live"]}},
    }
    note(str(result))
    if arguments.plot:
        lines = {f"GPT-2, AdamW at {own:g}": points for own, points in baselines.items()}
        arguments.plot.write_text(draw(lines, {f"tiny, seed {seed}": points for seed, points in ours.items()}, target))

    def there(curve: Curve) -> bool:
        return curve.step == whole["step"]

    for name, overrides in () if arguments.no_ablations else WITHOUT.items():
        result["without"][name] = train(overrides, there, there).points[-1]
        note(f"Without {name}: {result['without'][name]}")
    show(result, arguments.json)


if __name__ == "__main__":
    main()
