"""A process that imports torch and Composer ahead of time, and then waits to become a rank.

The imports are most of a small job's restart. The launcher sends the rank's environment variables as one line of
JSON on standard input. They are read only after the imports, and CUDA gets no context before the rank picks its GPU.
"""

import importlib
import json
import os
import runpy
import subprocess
import sys
from typing import IO

from dalsegno import messages

_IMPORTS = ("dalsegno.config.load", "dalsegno.training.loop", "torch._dynamo")


class Spare:
    """The launcher's handle on a spare process. `program` is the rank's module, followed by its arguments."""

    def __init__(self, program: list[str], variables: dict[str, str], log: IO[str] | None) -> None:
        command = [sys.executable, "-P", "-m", "dalsegno.launch.spare", *program]
        self.log = log
        self.process = subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=log, stderr=log
        )

    def activate(self, variables: dict[str, str]) -> bool:
        """Make it a rank with these environment variables. Returns False if it has died."""
        assert self.process.stdin is not None
        try:
            with self.process.stdin as pipe:
                pipe.write(json.dumps(variables).encode() + b"\n")
        except BrokenPipeError:
            self.close()
            return False
        return True

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()
        if self.log is not None:
            self.log.close()


def main() -> None:
    messages.configure_logging(quiet=True)  # which also silences the libraries' notices at import
    for name in _IMPORTS:
        importlib.import_module(name)
    line = sys.stdin.readline()
    if not line:  # the launcher is gone
        os._exit(0)
    os.environ.update(json.loads(line))
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
