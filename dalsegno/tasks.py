"""Multiple-choice tasks inside training."""

from composer import Callback

from dalsegno.setup import Setup
from llm.composer_model import LanguageModel
from llm.optim.averages import Weights


def task_callbacks(setup: Setup, model: LanguageModel, weights: Weights) -> list[Callback]:
    return []
