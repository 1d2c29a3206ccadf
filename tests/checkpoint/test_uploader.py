"""The order and the retries of uploads, with a store and a clock that the tests drive."""

import queue
import threading
from types import SimpleNamespace

import pytest

from llm.checkpoint import upload_progress, uploader
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import FileRecord, Manifest
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.uploader import Uploader
from llm.errors import Unavailable
from llm.parallel.ranks import Ranks
from llm.stores.base import UploadCancelled

FILES = ("a", "b")


class Job:
    """An `Uploader` whose checkpoints have two files, each of which takes `seconds_per_file` on a fake clock."""

    def __init__(self, monkeypatch, seconds_per_file=10):
        self.now = 0.0
        self.seconds_per_file = seconds_per_file
        self.sent = []  # such as "2/a"
        self.commits = []
        self.pauses = []
        self.before_file = lambda name, is_cancelled: None
        self.committed = queue.Queue()
        for module in (uploader, upload_progress):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(uploader, "backoff", lambda failures: self.pauses.append(failures) or 0.0)
        folder = SimpleNamespace(
            ranks=Ranks(),
            store=self,
            disk=SimpleNamespace(local_path=str),
            check_newest=lambda: None,
            keep_local_copy=self.committed.put,
        )
        self.history = SimpleNamespace(retention=Retention(last=-1), manifests=[], commit=self.commit)
        self.uploader = Uploader(folder, self.history)

    def upload(self, key, source, is_cancelled):
        name = key.removeprefix("checkpoints/step-")
        self.before_file(name, is_cancelled)
        if is_cancelled():
            raise UploadCancelled
        self.now += self.seconds_per_file
        self.sent.append(name)

    def commit(self, manifest):
        self.history.manifests.append(manifest)
        self.commits.append(manifest.step)

    def save(self, step, **facts):
        self.uploader.add(Manifest("run", 1, step, dict.fromkeys(FILES, FileRecord(1000, "", 0)), **facts))

    def stop_during(self, file, seconds_in, grace, **facts):
        """Save step 2. When `file` has been under way for so many seconds, save step 3 and stop."""
        under_way = threading.Event()
        decided = threading.Event()

        def hold(name, is_cancelled):
            if name == file and not under_way.is_set():
                self.now += seconds_in
                under_way.set()
                decided.wait()
                if not is_cancelled():
                    self.now -= seconds_in

        decide = self.uploader._put_newest_first
        self.uploader._put_newest_first = lambda *arguments: decide(*arguments) or decided.set()
        self.before_file = hold
        self.save(2, **facts)
        under_way.wait()
        self.save(3)
        self.uploader.finish(grace - 10, grace)
        assert self.uploader.error is None


@pytest.mark.parametrize("has_measured", [False, True])
def test_the_stop_s_save_goes_first_and_the_older_is_left_if_it_cannot_follow_in_time(monkeypatch, has_measured):
    job = Job(monkeypatch)
    if has_measured:
        job.save(1)
        job.committed.get()
    job.stop_during("2/a", seconds_in=2, grace=30)  # a checkpoint takes 20 s
    assert job.commits == [1] * has_measured + [3]
    assert job.sent[-2:] == ["3/a", "3/b"] and job.uploader.outage is None


@pytest.mark.parametrize(("grace", "facts"), [(60, {}), (30, {"permanent": True})])
def test_the_older_follows_if_it_fits_or_is_to_be_kept(monkeypatch, grace, facts):
    job = Job(monkeypatch)
    job.stop_during("2/b", seconds_in=2, grace=grace, **facts)
    assert job.commits == [3, 2]
    assert job.sent == ["2/a", "3/a", "3/b", "2/a", "2/b"]  # the commit of step 3 may have deleted 2/a


@pytest.mark.parametrize(("file", "seconds_in", "first"), [("2/b", 1, 2), ("2/a", 15, 2), ("2/a", 1, 3)])
def test_the_older_goes_first_if_only_it_can_finish_in_time(monkeypatch, file, seconds_in, first):
    job = Job(monkeypatch, seconds_per_file=20)  # a checkpoint takes 40 s
    job.save(1)
    job.committed.get()
    job.stop_during(file, seconds_in, grace=30)
    assert job.commits[1] == first


def fail(job, failures):
    """Make each named file fail so many times, after 100 s each."""

    def before_file(name, is_cancelled):
        if failures.get(name, 0) > 0:
            failures[name] -= 1
            job.now += 100
            raise Unavailable("SlowDown.")

    job.before_file = before_file


def test_finished_files_are_not_sent_again_and_pauses_grow_until_one_is_stored(monkeypatch):
    job = Job(monkeypatch)
    fail(job, {"1/a": 3, "1/b": 2})
    job.save(1)
    job.committed.get()
    job.uploader.finish(600)
    assert job.sent == ["1/a", "1/b"] and job.pauses == [1, 2, 3, 1, 2]
    assert job.uploader.outage is None


@pytest.mark.parametrize(("failures", "commits"), [(6, [1]), (100, [])])
def test_a_last_upload_that_fails_late_gets_the_whole_timeout_and_no_more(monkeypatch, failures, commits):
    job = Job(monkeypatch, seconds_per_file=3600)
    fail(job, {"1/b": failures})
    with job.uploader._changed:  # so that the job is ending before the upload starts
        job.save(1)
        job.uploader._start_ending(600, float("inf"))
    job.uploader._thread.join()
    assert job.commits == commits
    assert commits or (job.now == 3600 + 700 and job.uploader.outage is not None)


def test_a_checkpoint_that_is_dropped_as_the_store_returns_is_kept_if_it_is_committed_after_all(tmp_path):
    folder = RunFolder(str(tmp_path), Ranks(), 0)
    folder.read()
    folder.claim()
    history = CheckpointHistory(folder, Retention(last=1), [])
    for step in (2, 4, 6):
        manifest = Manifest(folder.run_id, folder.attempt, step, {})
        folder.store.write(manifest.id.key("state.json"), b"{}")
        if step == 4:
            history.abandon(manifest.id)
        history.commit(manifest)
        assert set(folder.store.list("checkpoints")) == {manifest.key, manifest.id.key("state.json")}
    folder.release()
