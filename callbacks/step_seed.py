"""Seed each step by itself, so that dropout is the same whether or not the run was resumed."""

import torch
from composer import Callback, Logger, State

from llm.seeds import derive_seed


class StepSeed(Callback):
    def __init__(self, seed: int, rank: int) -> None:
        self.seed, self.rank = seed, rank

    def batch_start(self, state: State, logger: Logger) -> None:
        seed = derive_seed(self.seed, "step", int(state.timestamp.batch), self.rank)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
