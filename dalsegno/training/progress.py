"""Write and restore the part of a checkpoint that is not tensors, chiefly its `state.json`."""

import datetime
import json
from dataclasses import dataclass
from typing import Any

from composer import State, Timestamp

from dalsegno import __version__
from dalsegno.training.callback_state import CallbackStates
from dalsegno.training.learning_rate import curve_record
from dalsegno.training.setup import Setup
from dalsegno.training.stage_history import stage_records
from llm.checkpoint.metric_log import MetricLog
from llm.checkpoint.optimizer import OptimizerState
from llm.checkpoint.saver import SmallFiles
from llm.stores.credentials import redact
from llm.training.step import StepStatus


@dataclass(frozen=True)
class Progress:
    """How far a run has come: its counters, its position in the data, its callbacks' state and its metrics."""

    setup: Setup
    status: StepStatus
    callback_states: CallbackStates
    optimizer_state: OptimizerState
    metric_log: MetricLog | None  # on rank 0

    def snapshot(self, state: State) -> SmallFiles:
        """Capture the progress now, and return a function that gives this rank's files. Only rank 0 has any.

        The saver calls that function in the background, while training goes on.
        """
        if self.metric_log is None:
            return dict
        state_json = json.dumps(self._state_dict(state.timestamp)).encode()
        read_metrics = self.metric_log.snapshot()
        optimizer_files = self.optimizer_state.small_files()
        tokenizer = self.setup.data.tokenizer

        def files() -> dict[str, bytes]:
            return {
                **optimizer_files,
                "state.json": state_json,
                "tokenizer.json": tokenizer.serialized,
                **read_metrics().checkpoint_files(),
            }

        return files

    def restore(self, stored: dict[str, Any], state: State) -> None:
        """Load a checkpoint's `state.json` into Composer and the callbacks. The data loader must be in position."""
        state.timestamp = self._restore_timestamp(stored["timestamp"])
        self.status.validated_step = stored["validated_step"]
        self.callback_states.load_state_dict(stored["callbacks"])

    def _state_dict(self, timestamp: Timestamp) -> dict[str, Any]:
        data = self.setup.data
        return {
            "dalsegno": __version__,
            "step": int(timestamp.batch),
            "total_steps": self.setup.schedule.total_steps,
            "position": data.train.position,
            "timestamp": {
                "batch": int(timestamp.batch),
                "sample": int(timestamp.sample),
                "token": int(timestamp.token),
                "seconds": timestamp.total_wct.total_seconds(),
            },
            "validated_step": self.status.validated_step,
            "callbacks": self.callback_states.state_dict(),
            "microbatch": self.setup.microbatch_size_after(int(timestamp.batch)),
            "stages": stage_records(self.setup.schedule),
            "learning_rate": curve_record(self.setup.lr_curve, int(timestamp.batch)),
            "config": redact(self.setup.config.model_dump(mode="json")),
            "stream": data.train.plan.to_json(),
            "tokenizer": data.tokenizer.describe(),
        }

    def _restore_timestamp(self, stored: dict[str, Any]) -> Timestamp:
        """The counts within the epoch follow from the loader's position, so they are not stored."""
        loader = self.setup.data.train
        sample_in_epoch = loader.sequences_in_epoch
        global_batch_size = self.setup.schedule.at(stored["batch"]).global_batch_size
        return Timestamp(
            batch=stored["batch"],
            sample=stored["sample"],
            token=stored["token"],
            epoch=loader.epoch,
            batch_in_epoch=sample_in_epoch // global_batch_size,
            sample_in_epoch=sample_in_epoch,
            total_wct=datetime.timedelta(seconds=stored["seconds"]),
        )
