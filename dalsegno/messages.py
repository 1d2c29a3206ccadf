"""Console output: printing our log messages and errors, and silencing those of libraries."""

import io
import logging
import os
import sys
import warnings

from llm.errors import RunError, from_os_error
from llm.stores.credentials import redact

log = logging.getLogger("dalsegno")

_QUIET_LIBRARY_VARIABLES = {
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_NOISY_MODULES = r"(composer|streaming|torch\w*|transformers|mcli|google|paramiko)(\.|$)"


class _PrintHandler(logging.Handler):
    """Prints log messages, with credentials redacted, to `stdout` or `stderr`."""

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
    """Print our log messages to `stdout` or `stderr`. With `quiet`, print only errors."""
    for output in (sys.stdout, sys.stderr):
        if isinstance(output, io.TextIOWrapper):
            output.reconfigure(errors="backslashreplace")  # generated text holds any character, whatever the locale
    log.handlers = [_PrintHandler(stream)]
    log.propagate = False
    log.setLevel(logging.ERROR if quiet else logging.INFO)
    _silence_libraries()


def _silence_libraries() -> None:
    """The user's own environment variables and `-W` options win over this."""
    for name, value in _QUIET_LIBRARY_VARIABLES.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.filterwarnings("ignore", module=_NOISY_MODULES)
        warnings.filterwarnings("ignore", category=FutureWarning)
        logging.getLogger("torch.utils._pytree").addFilter(_is_not_torchao_enum_notice)


def _is_not_torchao_enum_notice(record: logging.LogRecord) -> bool:
    """False for torch's notice that torchao registers its enums in a deprecated way. transformers imports torchao."""
    message = record.getMessage()
    is_torchao_enum = message.startswith(("<enum 'KernelPreference'>", "<enum 'ScaleCalculationMode'>"))
    return not (is_torchao_enum and "register_constant()" in message)


def report_error(error: RunError | OSError) -> int:
    """Print an error without a traceback, and return its exit code."""
    failure = from_os_error(error) if isinstance(error, OSError) else error
    print(f"Error: {redact(str(failure))}", file=sys.stderr, flush=True)
    return failure.exit_code
