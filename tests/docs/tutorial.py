"""Runs the commands of docs/tutorial.md. `python -m tests.docs.tutorial` writes their output into that page."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/tutorial.md"
# A block of commands, and the block of output that may follow it.
STEP = re.compile(r"^```sh\n(?P<commands>.*?)^```\n(?:\n```text\n(?P<output>.*?)^```\n)?", re.MULTILINE | re.DOTALL)


class Shell:
    """A user's shell in an empty folder, with this checkout's `dalsegno` and this `python` on its PATH."""

    def __init__(self, root):
        self.folder = root / "work"
        self.folder.mkdir()
        programs = root / "bin"
        programs.mkdir()
        python = shlex.quote(sys.executable)
        for name, command in {"python": python, "dalsegno": f"{python} -P -m dalsegno"}.items():
            (programs / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (programs / name).chmod(0o755)
        self.environment = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "DALSEGNO_CACHE": str(root / "cache"),
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }

    def run(self, commands):
        """Return what the commands print. Each of them must exit with 0."""
        process = subprocess.run(
            ["bash", "-e", "-c", commands],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert process.returncode == 0, f"{commands}exited with {process.returncode}:\n{process.stdout}"
        return process.stdout


def refresh_page():
    with tempfile.TemporaryDirectory() as root:
        shell = Shell(Path(root))

        def with_new_output(step):
            block = f"```sh\n{step['commands']}```\n"
            output = shell.run(step["commands"])
            output = output.replace(f"{shell.folder}/", "")
            if not output:
                return block
            lines = "".join(f"{line.rstrip()}\n" for line in output.splitlines())
            return f"{block}\n```text\n{lines}```\n"

        PAGE.write_text(STEP.sub(with_new_output, PAGE.read_text()))


if __name__ == "__main__":
    refresh_page()
