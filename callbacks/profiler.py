"""A trace of chosen steps for each rank, in the run folder."""

import logging
import tempfile
from pathlib import Path

import torch
from composer import Callback, Logger, State

from llm.config.callbacks import ProfilerConfig
from llm.errors import RunError
from llm.stores import Store

log = logging.getLogger("dalsegno")


class Profiler(Callback):
    def __init__(self, config: ProfilerConfig, store: Store, rank: int) -> None:
        self.config, self.store, self.rank = config, store, rank
        self._profile: torch.profiler.profile | None = None

    def before_dataloader(self, state: State, logger: Logger) -> None:
        if self._profile is None and int(state.timestamp.batch) + 1 in self.config.steps:
            memory, stacks = self.config.memory, self.config.stacks
            self._profile = torch.profiler.profile(record_shapes=True, profile_memory=memory, with_stack=stacks)
            self._profile.start()

    def batch_end(self, state: State, logger: Logger) -> None:
        if (profile := self._stop()) is None:
            return
        name = f"step-{int(state.timestamp.batch)}-rank-{self.rank}.json.gz"
        try:
            with tempfile.TemporaryDirectory() as folder:
                profile.export_chrome_trace(f"{folder}/{name}")
                self.store.upload(f"traces/{name}", Path(folder, name))
            log.info(f"Wrote the trace {self.store.url}/traces/{name}.")
        except (RunError, OSError) as error:
            log.warning(f"The trace {name} is lost: {error}")

    def close(self, state: State, logger: Logger) -> None:
        self._stop()

    def _stop(self) -> torch.profiler.profile | None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
        return profile
