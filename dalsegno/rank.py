"""The process of one rank, whichever launcher started it."""

import os
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from dalsegno import messages
from dalsegno.signals import StopRequest
from llm.credentials import redact
from llm.errors import EXIT_FAILED, EXIT_REFUSED, RunError, Unavailable

USAGE = """usage: composer [-n N] train.py CONFIG [key=value ...]

Train the model that CONFIG describes, or go on from its newest checkpoint.
CONFIG is a YAML file or the name of a shipped recipe; key=value overrides one setting, as in optimizer.lr=1e-3."""
_PEER_GONE = re.compile(r"Connection (was likely )?(closed|reset)|Broken pipe|remote process exited", re.IGNORECASE)


def main(arguments: Sequence[str] | None = None, callbacks: Callable[[], Sequence[Any]] = tuple) -> NoReturn:
    """`callbacks` makes further Composer callbacks, anew for each attempt."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or {"-h", "--help"} & set(arguments):
        print(USAGE)
        sys.exit(0 if arguments else EXIT_REFUSED)
    stop = StopRequest()
    stop.listen()
    messages.configure_logging("stdout", quiet=int(os.environ.get("RANK", 0)) > 0)
    run_and_exit(lambda: _train(arguments, stop, callbacks), stop)


def run_and_exit(work: Callable[[], int], stop: StopRequest | None = None) -> NoReturn:
    """End the process with the code that `work` returns, or with a word on why it failed."""
    rank, stop = int(os.environ.get("RANK", 0)), stop or StopRequest()
    try:
        code = work()
    except (RunError, OSError) as error:
        code = messages.report_error(error)
    except Exception as error:
        if stop.starting and stop.requested_at is not None:
            time.sleep(10)  # another rank left on the same request, which is about to end this one too
        if isinstance(error, RuntimeError) and _PEER_GONE.search(str(error)):
            code = messages.report_error(
                Unavailable(f"Rank {rank} lost touch with another rank, whose output has the cause.")
            )
        else:
            print(redact(traceback.format_exc()), file=sys.stderr, flush=True)
            code = EXIT_FAILED
    stop.starting = False
    sys.stdout.flush()
    if code == EXIT_REFUSED and rank:
        time.sleep(1)  # so that rank 0, whose output is shown, can say it first
    # After a failure, background threads may be waiting for ranks that are gone.
    os._exit(code)


def _train(arguments: Sequence[str], stop: StopRequest, callbacks: Callable[[], Sequence[Any]]) -> int:
    from dalsegno.config_errors import conflicts_as_user_error
    from dalsegno.config_file import load_config

    config = load_config(arguments[0], arguments[1:])
    world = int(os.environ.get("WORLD_SIZE", 1))
    with conflicts_as_user_error():
        config.check_ranks(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))

    from llm import compat

    compat.import_composer()
    from dalsegno.run import train

    return train(config, stop, callbacks)


if __name__ == "__main__":
    main()
