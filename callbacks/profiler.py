"""Record traces of the configured steps with torch.profiler."""

import logging
import tempfile
from pathlib import Path

import torch
from composer import Callback, Logger, State

from llm.config.callbacks import ProfilerConfig
from llm.errors import RunError
from llm.stores import Store, store_timeout

log = logging.getLogger("dalsegno")
STORE_WAIT = 10.0  # seconds; training does not wait out an outage for a trace


class Profiler(Callback):
    """Writes a Chrome trace to `traces/` in the run folder, for each rank and each step in `config.steps`."""

    state_key = "Profiler"

    def __init__(self, config: ProfilerConfig, store: Store, rank: int) -> None:
        self.config = config
        self.store = store
        self.rank = rank
        self._profile: torch.profiler.profile | None = None

    def before_dataloader(self, state: State, logger: Logger) -> None:
        next_step = int(state.timestamp.batch) + 1
        if self._profile is None and next_step in self.config.steps:
            self._profile = torch.profiler.profile(
                record_shapes=True, profile_memory=self.config.memory, with_stack=self.config.stacks
            )
            self._profile.start()

    def batch_end(self, state: State, logger: Logger) -> None:
        profile = self._stop_profiling()
        if profile is None:
            return
        filename = f"step-{int(state.timestamp.batch)}-rank-{self.rank}.json.gz"
        try:
            with tempfile.TemporaryDirectory() as folder, store_timeout(STORE_WAIT):
                path = Path(folder, filename)
                profile.export_chrome_trace(str(path))
                self.store.upload(f"traces/{filename}", path)
            log.info(f"Wrote the trace {self.store.url}/traces/{filename}.")
        except (RunError, OSError) as error:
            log.warning(f"The trace {filename} is lost: {error}")

    def close(self, state: State, logger: Logger) -> None:
        self._stop_profiling()

    def _stop_profiling(self) -> torch.profiler.profile | None:
        """Stop the running profile and return it, if there is one."""
        profile = self._profile
        self._profile = None
        if profile is not None:
            profile.stop()
        return profile
