"""Trains with Dal Segno and all its default callbacks or, with the setting `bare`, its model in a bare loop."""

from typing import Any

import torch
from composer import Callback, Logger, State

from benchmarks.workers.step_channel import StepChannel
from dalsegno.config.load import load_config
from dalsegno.launch import rank
from dalsegno.training.setup import build_setup
from llm.batch import split_batch
from llm.optim.build import build_optimizer
from llm.parallel.parallelize import init_weights


class ReportSteps(Callback):
    """Reports each step once the other callbacks have finished with it."""

    def __init__(self, channel: StepChannel) -> None:
        self.channel = channel

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.channel.step_done()


def run_bare_loop(channel: StepChannel) -> None:
    """Train on one batch again and again, with no Trainer, loader or callback, to show what those cost."""
    setup = build_setup(load_config(channel.settings["config"]))
    model = setup.build_model()
    init_weights(model.net, seed=0)
    optimizer = build_optimizer(setup.config.optimizer, model.net)

    batch: Any = setup.data.train.batch_at(0)
    batch["totals"] = batch["counts"]  # there is one rank
    for key, value in batch.items():
        if torch.is_tensor(value):
            batch[key] = value.to(setup.parallel_dims.device)

    while True:
        for microbatch in split_batch(batch, setup.microbatch_sizes[0]):
            model(microbatch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        channel.step_done()


def main() -> None:
    channel = StepChannel()
    if channel.settings.get("bare"):
        run_bare_loop(channel)
    else:
        arguments = [channel.settings["config"], *channel.settings.get("overrides", ())]
        rank.main(arguments, lambda: [ReportSteps(channel)])


if __name__ == "__main__":
    main()
