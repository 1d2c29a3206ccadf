import pytest

from llm.stores import retries


class Clock:
    """Stands in for the `time` module. A pause takes no time, is noted, and calls `on_pause`."""

    def __init__(self):
        self.now = 0.0
        self.pauses = []
        self.on_pause = lambda: None

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.pauses.append(seconds)
        self.on_pause()


@pytest.fixture
def clock(monkeypatch):
    """The clock of `retry`."""
    clock = Clock()
    monkeypatch.setattr(retries, "time", clock)
    return clock
