"""Reseed torch's random number generators at the start of every step."""

import torch
from composer import Callback, Logger, State

from llm.seeds import derive_seed


class StepSeed(Callback):
    """Derives the seed from the run's seed, the step and the rank, so that a resumed run draws the same dropout."""

    state_key = "StepSeed"

    def __init__(self, seed: int, rank: int) -> None:
        self.seed = seed
        self.rank = rank

    def batch_start(self, state: State, logger: Logger) -> None:
        seed = derive_seed(self.seed, "step", int(state.timestamp.batch), self.rank)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
