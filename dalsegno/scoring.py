"""What `dalsegno eval` was asked, and the process of one of its ranks."""

import os
import signal
import sys
from typing import Literal

from dalsegno import messages
from dalsegno.printing import show
from dalsegno.rank import run_and_exit
from dalsegno.signals import STOP_SIGNALS
from llm.config.base import Section
from llm.config.tasks import TaskConfig


class Scoring(Section):
    model: str
    data: str | None = None
    task: TaskConfig | None = None
    average: str | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    limit: int | None = None  # of the data's rows
    seq_len: int | None = None
    batch_tokens: int | None = None
    endings: bool = False
    as_json: bool = False


def run(job: Scoring) -> int:
    from dalsegno.evaluation import evaluate

    output = os.dup(1)
    os.dup2(2, 1)  # native libraries print too, and standard output is for the result alone
    result = evaluate(job)
    sys.stdout.flush()
    os.dup2(output, 1)
    if int(os.environ.get("RANK", 0)) == 0:
        show(result, job.as_json)
    return 0


def main(request: str) -> None:
    """The launcher starts ranks with the stop signals blocked. Scoring has nothing to save, so they end it at once."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    messages.configure_logging(quiet=os.environ.get("RANK", "0") != "0")
    run_and_exit(lambda: run(Scoring.model_validate_json(request)))


if __name__ == "__main__":
    main(sys.argv[1])
