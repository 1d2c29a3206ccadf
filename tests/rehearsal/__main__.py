"""Rehearse one config on the stand-in GPU, and print what each step asks of the device."""

import argparse
import sys
import tempfile
from pathlib import Path

from dalsegno.launch import rank
from tests.rehearsal import driver


def main():
    parser = argparse.ArgumentParser("python -m tests.rehearsal", description=__doc__)
    parser.add_argument("config", help="a YAML file, or the name of a shipped recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--ranks", type=int, default=1, help="play rank 0 of this many")
    parser.add_argument("--win", action="append", default=[], metavar="KERNEL", help="let it win its start-up race")
    parser.add_argument("--out", help="a new folder for the run and for phases.json, which names every kernel")
    arguments = parser.parse_intermixed_args()
    if not driver.is_loaded():
        driver.restart_on_stand_in(["-X", "faulthandler", "-m", "tests.rehearsal", *sys.argv[1:]])

    from tests.rehearsal.run import rehearse

    def run():
        with tempfile.TemporaryDirectory(prefix="rehearsal-") as temporary:
            folder = Path(arguments.out or temporary)
            return rehearse(arguments.config, arguments.overrides, arguments.ranks, folder, arguments.win)

    rank.run_and_exit(run)


if __name__ == "__main__":
    main()
