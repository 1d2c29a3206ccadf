"""Dal Segno with every default callback, or with `bare`, its model and optimizer in a loop of four lines."""

import torch
from composer import Callback, Logger, State

from benchmarks.workers.turns import Turns
from dalsegno.config.load import load_config
from dalsegno.launch import rank
from dalsegno.training.setup import build_setup
from llm.batch import split_batch
from llm.optim.build import build_optimizer
from llm.parallel.parallelize import init_weights


class Pace(Callback):
    def __init__(self, turns: Turns) -> None:
        self.turns = turns

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        self.turns.step_done()


def bare_loop(turns: Turns) -> None:
    setup = build_setup(load_config(turns.settings["config"]))
    model = setup.build_model()
    init_weights(model.net, 0)
    optimizer = build_optimizer(setup.config.optimizer, model.net)
    batch = setup.data.train.batch_at(0)
    batch = {k: v.to(setup.parallel_dims.device) if torch.is_tensor(v) else v for k, v in batch.items()}
    while True:
        for part in split_batch(batch | {"totals": batch["counts"]}, setup.microbatch_size):
            model(part).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        turns.step_done()


if __name__ == "__main__":
    turns = Turns()
    if turns.settings.get("bare"):
        bare_loop(turns)
    rank.main([turns.settings["config"], *turns.settings.get("overrides", ())], lambda: [Pace(turns)])
