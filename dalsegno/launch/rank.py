"""The entry point of one rank's process, whichever launcher started it."""

import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dalsegno import messages
from dalsegno.launch import torchrun
from dalsegno.launch.notes import NOTES_VARIABLE, NoteWriter
from dalsegno.launch.spot import listen_for_notice
from dalsegno.launch.srun import join_srun_job
from dalsegno.training.signals import StopRequest
from llm.errors import EXIT_FAILED, EXIT_REFUSED, EXIT_UNAVAILABLE, RunError, Unavailable
from llm.stores.credentials import redact

USAGE = """usage: composer [-n N] train.py CONFIG [key=value ...]

Train the model that CONFIG describes, or go on from its newest checkpoint.
CONFIG is a YAML file or the name of a shipped recipe; key=value overrides one setting, as in optimizer.lr=1e-3."""
_GLOO_CONNECTION_LOST = re.compile(r"Connection (closed|reset)|Broken pipe", re.IGNORECASE)


def main(arguments: Sequence[str] | None = None, callbacks: Callable[[], Sequence[Any]] = tuple) -> NoReturn:
    """Train on this rank, and exit. `callbacks` creates extra Composer callbacks, and is called for each attempt."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        print(USAGE)
        sys.exit(EXIT_REFUSED)
    if "-h" in arguments or "--help" in arguments:
        print(USAGE)
        sys.exit(0)
    try:
        join_srun_job(arguments)
    except (RunError, OSError) as error:
        sys.exit(messages.report_error(error))
    stop = StopRequest()
    stop.listen()
    messages.configure_logging("stdout", quiet=_global_rank() > 0)
    notes = _open_notes()
    run_and_exit(lambda: _train(arguments, stop, notes, callbacks), stop, notes)


def _open_notes() -> NoteWriter:
    """Start this rank's note for whoever may restart it. A rank that torchrun should not have restarted exits here."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if NOTES_VARIABLE in os.environ:
        return NoteWriter(Path(os.environ.pop(NOTES_VARIABLE)), local_rank)
    folder = torchrun.notes_folder()
    if folder is not None:
        torchrun.count_time_limit_from_agents_start()
        try:
            torchrun.check_restart(folder, local_rank)
        except torchrun.NotRestarted as error:
            os._exit(messages.report_error(error))
    return NoteWriter(folder, local_rank)


def run_and_exit(work: Callable[[], int], stop: StopRequest | None = None, notes: NoteWriter | None = None) -> NoReturn:
    """End the process with the exit code that `work` returns, or print why it failed and end with the error's."""
    stop = stop or StopRequest()
    try:
        code = work()
        # After a signal, only the launcher knows whether to go on.
        is_final = stop.is_final or stop.requested_at is None
    except (RunError, OSError) as error:
        code = messages.report_error(error)
        # A bare OSError may pass, as when a network file system stalls.
        is_final = isinstance(error, RunError) and code != EXIT_UNAVAILABLE
    except Exception as error:
        if stop.in_startup and stop.requested_at is not None:
            time.sleep(10)  # another rank exited on the same stop request, which is about to end this one too
        code = _report_unexpected(error)
        is_final = False
    stop.in_startup = False
    if notes is not None:
        notes.end(code, is_final)
    sys.stdout.flush()
    if code == EXIT_REFUSED and _global_rank() != 0:
        time.sleep(1)  # so that rank 0, whose output is shown, can print the error first
    # Not sys.exit: after a failure, background threads may be waiting for ranks that are gone.
    os._exit(code)


def _global_rank() -> int:
    return int(os.environ.get("RANK", 0))


def _report_unexpected(error: Exception) -> int:
    """Print an exception that is not one of ours, and return the exit code."""
    if not _is_lost_peer(error):
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)
        return EXIT_FAILED
    # torch's message is shown too: the same types report local faults, such as a port in use or an NCCL setting.
    detail = str(error).partition("Exception raised from")[0].strip()  # without the C++ stack
    message = (
        f"Rank {_global_rank()} lost touch with another rank, whose output may have the cause. torch says: {detail}"
    )
    return messages.report_error(Unavailable(message))


def _is_lost_peer(error: Exception) -> bool:
    """Whether an exception says that communication with another rank failed."""
    dist = sys.modules.get("torch.distributed")  # not imported here: if torch is not loaded, the error is not its
    if dist is not None and isinstance(error, dist.DistNetworkError | dist.DistStoreError | dist.DistBackendError):
        return True
    # gloo raises a plain RuntimeError, so only its text tells.
    return type(error) is RuntimeError and _GLOO_CONNECTION_LOST.search(str(error)) is not None


def _train(
    arguments: Sequence[str], stop: StopRequest, notes: NoteWriter, callbacks: Callable[[], Sequence[Any]]
) -> int:
    """Validate the config before importing torch, so that a mistake in it is reported at once."""
    from dalsegno.config.errors import conflicts_as_user_error
    from dalsegno.config.load import load_config

    config = load_config(arguments[0], arguments[1:])
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    with conflicts_as_user_error():
        config.check_ranks(world_size, local_world_size)

    def stop_for_notice(seconds_left: float) -> None:
        print(f"{config.spot_notice} takes this machine back in {seconds_left:.0f} s, so the job stops.", flush=True)
        notes.note_that_node_is_leaving()
        stop.request(seconds_left)

    if config.spot_notice is not None and int(os.environ.get("LOCAL_RANK", 0)) == 0:
        listen_for_notice(config.spot_notice, config.spot_notice_url, stop_for_notice)

    from callbacks.step_announcer import StepAnnouncer
    from dalsegno.training.loop import train

    return train(config, stop, lambda: [StepAnnouncer(notes.begin_step), *callbacks()])


if __name__ == "__main__":
    main()
