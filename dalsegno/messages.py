"""What a person is told, and what libraries are kept from telling."""

import io
import logging
import os
import sys
import warnings

from llm.credentials import redact
from llm.errors import RunError, from_os_error

log = logging.getLogger("dalsegno")


class _PrintHandler(logging.Handler):
    def __init__(self, stream: str) -> None:
        super().__init__()
        self.stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time, because a progress bar swaps the stream to print above itself.
            print(prefix + redact(record.getMessage()), file=getattr(sys, self.stream), flush=True)
        except OSError:
            self.handleError(record)  # a closed terminal must not end a run


def configure_logging(stream: str = "stderr", quiet: bool = False) -> None:
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(errors="backslashreplace")  # samples hold any character, whatever the locale
    log.handlers, log.propagate = [_PrintHandler(stream)], False
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    for name, value in (
        ("TORCH_CPP_LOG_LEVEL", "ERROR"),
        ("TRANSFORMERS_VERBOSITY", "error"),
        ("HF_HUB_VERBOSITY", "error"),
    ):
        os.environ.setdefault(name, value)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        warnings.filterwarnings(
            "ignore", module=r"(composer|streaming|torch\w*|transformers|mcli|google|paramiko)(\.|$)"
        )
        warnings.filterwarnings("ignore", category=FutureWarning)


def report_error(error: RunError | OSError) -> int:
    """Print a failure without a traceback, and return its exit code."""
    failure = from_os_error(error) if isinstance(error, OSError) else error
    print(f"Error: {redact(str(failure))}", file=sys.stderr, flush=True)
    return failure.exit_code
