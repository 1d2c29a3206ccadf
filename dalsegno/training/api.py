"""A Trainer for a program that calls `fit()` itself."""

from collections.abc import Sequence

from composer import Algorithm, Callback, Logger, State, Trainer

from dalsegno.config.run import RunConfig
from dalsegno.training.attempt import Attempt
from dalsegno.training.setup import build_setup
from llm.config.base import seconds
from llm.errors import Unavailable, UserError


class _Ending(Callback):
    attempt: Attempt | None = None

    def fit_end(self, state: State, logger: Logger) -> None:
        assert self.attempt is not None
        self.attempt.save_last()
        if outage := self.attempt.saver.finish(seconds(self.attempt.setup.config.store_timeout)):
            raise Unavailable(f"The last checkpoint is on this machine, but not in the store: {outage}")

    def post_close(self) -> None:
        if self.attempt is not None:
            self.attempt.release()


def build_trainer(
    config: RunConfig, callbacks: Sequence[Callback] = (), algorithms: Sequence[Algorithm] = ()
) -> Trainer:
    """The run's Trainer, at its newest checkpoint. `fit()` trains and saves; `close()` lets go of the run folder.

    Signals, `time_limit`, the watchdog and roll-backs belong to `dalsegno train`.
    """
    if config.save_folder is None or config.time_limit:
        raise UserError("build_trainer needs a save_folder, and cannot keep a time_limit.")
    ending = _Ending()
    attempt = ending.attempt = Attempt(build_setup(config), config.save_folder, [*callbacks, ending], algorithms)
    if attempt.step >= attempt.setup.schedule.total_steps:
        attempt.close()
        raise UserError(f"The run in {config.save_folder} has already finished. Raise max_duration to go on.")
    attempt.catch_up()
    return attempt.trainer
