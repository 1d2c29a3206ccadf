"""The spare processes that do a restart's imports ahead of time."""

import json
import os
import signal

import pytest

from dalsegno.launch.launcher import LaunchConfig, Launcher
from tests.harness import ROOT

RANK = """
import json, os, signal, sys, time
from pathlib import Path
from dalsegno.launch.notes import NOTES_VARIABLE, NoteWriter

folder = Path(sys.argv[1])
facts = {
    "pid": os.getpid(),
    "rank": os.environ["RANK"],
    "has_imported": "composer" in sys.modules,
    "blocks_signals": signal.SIGTERM in signal.pthread_sigmask(signal.SIG_BLOCK, []),
}
(folder / "facts.json").write_text(json.dumps(facts))
NoteWriter(Path(os.environ[NOTES_VARIABLE]), 0).begin_step(1)
while not (folder / "end").exists():
    time.sleep(0.02)
sys.exit(3)
"""


@pytest.mark.slow
def test_a_spare_becomes_the_next_rank_and_a_dead_one_is_replaced(tmp_path, monkeypatch):
    (tmp_path / "recording_rank.py").write_text(RANK)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{tmp_path}")
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # pytest keeps its own handlers
    launcher = Launcher("recording_rank", [str(tmp_path)], grace=60, spares_after=0)

    def run_until_there_is_a_spare(node_rank):
        def end_if_so():
            if launcher._spares:
                (tmp_path / "end").touch()

        (tmp_path / "end").unlink(missing_ok=True)
        assert launcher.run(LaunchConfig(1, 2, node_rank, "127.0.0.1", 1), end_if_so).code == 3
        return json.loads((tmp_path / "facts.json").read_text()), launcher._spares[0].process

    try:
        first, spare = run_until_there_is_a_spare(node_rank=0)
        second, next_spare = run_until_there_is_a_spare(node_rank=1)
        assert not first["has_imported"]
        assert second == {"pid": spare.pid, "rank": "1", "has_imported": True, "blocks_signals": True}
        next_spare.kill()
        next_spare.wait()
        third, last_spare = run_until_there_is_a_spare(node_rank=0)
        assert not third["has_imported"]
    finally:
        launcher.close()
    assert last_spare.poll() is not None
