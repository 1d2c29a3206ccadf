"""The history of metrics is stored once, in segments, and `metrics.jsonl` is still whole when a job ends."""

import gzip
import json
import shutil

import pytest

from callbacks.metrics_file import MetricsFile
from dalsegno.commands.inspection import inspect
from dalsegno.report.runs import describe_run
from llm.checkpoint import metric_history, metric_log
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.metric_history import MetricHistory
from llm.checkpoint.metric_log import MetricLog
from llm.checkpoint.reader import find_checkpoints
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.saver import Saver
from llm.errors import Unavailable
from llm.parallel.ranks import Ranks
from tests.harness import ADAM, assert_identical
from tests.hooks import At, Poison, kill, stop_after, use_small_segments


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(metric_log, "SEGMENT_BYTES", 100)
    monkeypatch.setattr(metric_log, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(metric_history, "CHUNK_BYTES", 1000)


class Job:
    """An attempt without a model. It logs its own number at each step, and saves only its metrics."""

    def __init__(self, location, checkpoint=None, is_branch=False, keep=-1):
        self.folder = RunFolder(str(location), Ranks(), 0)
        self.folder.read()
        self.folder.claim()
        self.step = checkpoint.id.step if checkpoint else 0
        history = MetricHistory.from_checkpoint(checkpoint) if checkpoint else MetricHistory()
        self.log = MetricLog(self.folder, history, is_branch)
        self.file = MetricsFile(self.log, self.step)
        self.file.start()
        self.history = CheckpointHistory(self.folder, Retention(keep), [], self.log.archive)

    def train_to(self, last_step):
        for step in range(self.step + 1, last_step + 1):
            self.file.log_step(step, {"attempt": self.folder.attempt})
        self.step = last_step
        saver = Saver(self.folder, self.history)
        manifest = Manifest(self.folder.run_id, self.folder.attempt, last_step, {})
        saver.save({}, self.log.snapshot()().checkpoint_files, manifest)
        assert saver.finish(0) is None
        return find_checkpoints(self.folder.store.url)[0]


def attempts_by_step(lines):
    return [(record["step"], record["attempt"]) for record in map(json.loads, lines.splitlines())]


def stored_lines(checkpoint):
    return b"".join(MetricHistory.from_checkpoint(checkpoint).chunks())


def test_a_save_and_a_resume_move_only_the_recent_lines_and_list_no_kept_checkpoint(url, gate):
    job = Job(url, keep=3)
    for step in range(100, 600, 100):
        gate.requests.clear()
        checkpoint = job.train_to(step)
    assert len(gzip.decompress(checkpoint.read("metrics.jsonl.gz")).splitlines()) == 101
    assert len(checkpoint.read("metrics.json")) < 150
    commit = gate.requests[: max(index for index, line in enumerate(gate.requests) if line.startswith("PUT"))]
    listed = {line.partition("prefix=")[2].partition("%2F")[2] for line in commit if "prefix=" in line}
    assert listed == {"attempts%2F", "checkpoints%2Fstep-200%2F"}

    gate.requests.clear()
    resumed = Job(url, checkpoint)
    assert not any("jsonl.gz" in line and "step-500" not in line and "GET" in line for line in gate.requests)
    expected = [(step, 1 if step <= 500 else 2) for step in range(1, 511)]
    assert attempts_by_step(stored_lines(resumed.train_to(510))) == expected


@pytest.mark.parametrize("harm", [None, "deleted", "cut", "of lost steps"])
def test_a_local_file_is_reset_to_the_checkpoint_whatever_became_of_it(tmp_path, harm):
    first = Job(tmp_path)
    first.train_to(50)
    checkpoint = first.train_to(100)
    first.train_to(200)
    path = first.log.path
    if harm == "deleted":
        path.unlink()
    elif harm == "cut":
        path.write_bytes(path.read_bytes()[:700])
    elif harm == "of lost steps":
        path.write_bytes(path.read_bytes().replace(b'"attempt": 1', b'"attempt": 7'))
    inode = path.stat().st_ino if harm is None else None

    second = Job(tmp_path, checkpoint)
    second.train_to(150)
    newest = second.train_to(250)
    assert attempts_by_step(path.read_bytes()) == [(step, 1 if step <= 100 else 2) for step in range(1, 251)]
    assert stored_lines(newest) == path.read_bytes()
    assert inode in (None, path.stat().st_ino)  # an intact file is not written again
    records = MetricHistory.from_checkpoint(newest).records_from(95)
    assert [record["step"] for record in records] == list(range(95, 251))


def test_a_segment_that_was_stored_though_its_write_failed_repeats_no_line(tmp_path, monkeypatch):
    job = Job(tmp_path)
    write = job.folder.store.write

    def write_and_fail(key, data):
        write(key, data)
        if key.startswith("metrics/"):
            raise Unavailable("The answer was lost.")

    monkeypatch.setattr(job.folder.store, "write", write_and_fail)
    job.train_to(10)
    monkeypatch.setattr(job.folder.store, "write", write)
    job.train_to(20)
    assert stored_lines(job.train_to(30)) == job.log.path.read_bytes()


def test_a_branch_has_its_own_copy_and_lost_segments_are_named(tmp_path, url, caplog):
    parent = Job(tmp_path / "parent")
    for step in (20, 40, 60, 80):
        parent.train_to(step)
    (checkpoint,) = find_checkpoints(str(tmp_path / "parent/checkpoints/step-80"))
    branch = Job(url, checkpoint, is_branch=True).train_to(90)

    missing, damaged, _, _ = sorted((tmp_path / "parent/metrics").iterdir())
    missing.unlink()
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert [step for step, _ in attempts_by_step(stored_lines(checkpoint))] == list(range(40, 81))
    assert "steps 0 to 19 are missing" in caplog.text and "steps 20 to 39 are damaged" in caplog.text
    shutil.rmtree(tmp_path / "parent")
    assert [step for step, _ in attempts_by_step(stored_lines(branch))] == list(range(1, 91))


def die_before_the_metrics_are_uploaded(state):
    from dalsegno.training import shutdown

    shutdown.upload_metrics = lambda attempt: kill(state)


def test_the_file_in_a_store_is_whole_after_a_stop_a_rollback_and_a_kill_at_the_very_end(new_run, url):
    settings = (*ADAM, "max_duration=8ba", "callbacks.nan_guard.max_skips=2")
    hooks = [Poison([48, 60]), At(1, use_small_segments, "init")]
    run = new_run(*settings, url=url).train(hooks=[*hooks, *stop_after(3)], code=75)
    assert list(run.metrics("lr")) == [1, 2, 3]
    run.train(hooks=[*hooks, At(8, die_before_the_metrics_are_uploaded)], code=-9)
    assert list(run.metrics("lr")) == [1, 2, 3] and run.store.list("metrics") and run.store.list("rollbacks")
    assert inspect(url)["latest"]["step"] == describe_run(run.store)["summary"]["step"] == 8

    assert "already finished" in run.train().output
    assert_identical(run, new_run(*settings).train(hooks=hooks))
    assert b'"step":8' in run.store.read("report.html")
