"""The loggers that a config asks for."""

from composer.loggers import LoggerDestination

from dalsegno.resume import Start
from dalsegno.setup import Setup
from llm.checkpoint.folder import RunFolder


def build_loggers(setup: Setup, folder: RunFolder, start: Start) -> list[LoggerDestination]:
    """Called on rank 0, for each attempt."""
    return []
