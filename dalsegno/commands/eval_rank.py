"""The entry point of each rank that `dalsegno eval` launches. Its one argument is an `EvalJob` as JSON."""

import os
import signal
import sys

from dalsegno import messages
from dalsegno.commands.printing import show
from dalsegno.launch.rank import run_and_exit
from dalsegno.training.signals import STOP_SIGNALS
from llm.eval.job import EvalJob

_STDOUT = 1
_STDERR = 2


def evaluate_and_print(job: EvalJob) -> int:
    """Run the job, print its result on rank 0, and return the exit code."""
    from dalsegno.models.evaluation import evaluate  # imports torch, which the launcher must not

    # Standard output is for the result alone. Native libraries print too, so the file descriptor is redirected.
    real_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    result = evaluate(job)
    sys.stdout.flush()
    os.dup2(real_stdout, _STDOUT)

    if int(os.environ.get("RANK", 0)) == 0:
        show(result, job.as_json)
    return 0


def main(job_json: str) -> None:
    """Run one rank, and exit the process."""
    # The launcher starts ranks with the stop signals blocked. An evaluation has nothing to save, so let them kill it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    messages.configure_logging(quiet=os.environ.get("RANK", "0") != "0")
    run_and_exit(lambda: evaluate_and_print(EvalJob.model_validate_json(job_json)))


if __name__ == "__main__":
    main(sys.argv[1])
