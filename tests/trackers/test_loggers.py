import gzip
import json
import logging
import math
import struct
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray
from wandb.proto.wandb_internal_pb2 import Record

from callbacks import background_logger
from dalsegno import messages
from dalsegno.commands.printing import show
from dalsegno.config.load import load_config, recipes
from dalsegno.config.run import RunConfig
from llm.checkpoint.metric_history import MetricHistory
from llm.config.loggers import WandBConfig
from llm.errors import UserError
from llm.stores.credentials import redact
from llm.stores.local import LocalStore
from llm.trackers import tensorboard
from llm.trackers.base import Tracker
from llm.trackers.wandb import WandB
from tests.harness import Launch, train_rank
from tests.hooks import Poison, stop_after

KEY, PASSWORD, SIGNATURE = "0123456789abcdef" * 2 + "01234567", "hunter2hunter2", "c2lnbmF0dXJl"
LOSSES = ("loss/train/total", "loss/eval")


@pytest.fixture(autouse=True)
def _nothing_leaves_the_machine(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "API_KEY": KEY, "BASE_URL": "http://127.0.0.1:1", "ERROR_REPORTING": "false"}
    settings |= {"SILENT": "true"}
    settings |= {"_DISABLE_STATS": "true"} | {f"{kind}_DIR": tmp_path / "home" for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    monkeypatch.delenv("WANDB_DIR", raising=False)
    monkeypatch.setattr(background_logger, "_warned_trackers", set())


def board(folder, tag):
    """What TensorBoard would show, as (step, value) in the order in which it holds them."""
    events = EventAccumulator(str(folder), tensor_size_guidance={"scalars": 0}).Reload().Tensors(tag)
    return [(event.step, make_ndarray(event.tensor_proto).tolist()) for event in events]


def wandb_records(path):
    """An offline run's file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a header."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def train_with_command_line(arguments, hooks):
    sys.argv[1:] = arguments
    train_rank(arguments, hooks)


def test_both_read_back_with_the_losses_across_a_roll_back_and_a_preemption(new_run):
    tags = ["${oc.env:WANDB_API_KEY}", f"ftp://me:{PASSWORD}@127.0.0.1/", f"http://127.0.0.1/a?sig={SIGNATURE}"]
    settings = (
        "loggers.tensorboard={}",
        f"loggers.wandb={{tags: {json.dumps(tags)}}}",
        "model.moe={num_experts: 4, top_k: 2}",
    )
    run, poison = new_run(), Poison([24, 36, 48])
    for hooks, code in ([poison, *stop_after(6)], 75), ([], 0):
        arguments = [str(run.config), *settings, "max_duration=8ba"]
        run.launch = Launch(run.root, train_with_command_line, (arguments, hooks))
        run.launch.expect(code)
        assert "Training is not affected" not in run.output

    for key in LOSSES:
        steps, values = zip(*board(run.folder / "tensorboard", key), strict=True)
        assert list(steps) == list(run.metrics(key))
        assert list(values) == pytest.approx(list(run.metrics(key).values()), rel=1e-7)  # it stores float32
    ((step, buckets),) = board(run.folder / "tensorboard", "moe/load/0")
    assert [count for *_, count in buckets] == run.metrics("moe/load/0")[step]

    records = [record for path in run.folder.glob("wandb/offline-run-*/*.wandb") for record in wandb_records(path)]
    assert [r.run.run_id for r in records if r.HasField("run")] == [run.store.read_json("run.json")["id"]] * 3
    assert {r.metric.step_metric for r in records if r.metric.glob_name == "*"} == {"step"}
    history = [r.history.item for r in records if r.HasField("history")]
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in history]
    rows.sort(key=lambda row: (row["attempt"], row["step"]))
    trained = [(row["attempt"], row["step"]) for row in rows if LOSSES[0] in row]
    assert trained == [(1, 1), (1, 2), (1, 3), (1, 4), (2, 3), (2, 4), (2, 5), (2, 6), (3, 7), (3, 8)]
    for key in LOSSES:
        assert {row["step"]: row[key] for row in rows if key in row} == run.metrics(key)

    written = [path for path in run.root.parent.rglob("*") if path.is_file()]
    assert {"config.yaml", "report.html", "state.a3.json", "debug.log"} <= {path.name for path in written}
    assert [(p, s) for p in written for s in (KEY, PASSWORD, SIGNATURE) if s.encode() in p.read_bytes()] == []
    assert RunConfig.model_validate(yaml.safe_load(run.store.read("config.yaml"))).loggers.wandb.tags[0] == "REDACTED"


def test_tensorboard_and_the_report_reach_an_object_store_while_wandb_fails(new_run, url, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DIR", __file__)
    run = new_run("loggers={tensorboard: {}, wandb: {}}", url=url).train()
    assert run.output.count("Weights & Biases failed") == 1
    for key in run.store.list("tensorboard"):
        run.store.download(key, tmp_path / key)
    assert dict(board(tmp_path / "tensorboard", LOSSES[0])) == pytest.approx(run.metrics(LOSSES[0]), rel=1e-7)
    assert b'"step":6' in run.store.read("report.html")


def attempt(tracker, steps, history=()):
    """Passes the steps through a logger, with each loss equal to the step plus a tenth of the tracker's attempt."""
    lines = b"".join(json.dumps({"step": step, "loss": step}).encode() + b"\n" for step in history)
    logger = background_logger.BackgroundLogger(
        tracker, MetricHistory(recent_gzip=gzip.compress(lines)), max(history, default=0)
    )
    logger.start()
    for step in steps:
        logger.log_step(step, {"loss": step + tracker.attempt / 10, "bad": None, "remark": "text"})
    return logger


def close(logger, patience=20):
    logger.close(SimpleNamespace(timestamp=1, max_duration=1), None)
    deadline = time.monotonic() + patience
    logger.wait(lambda: time.monotonic() < deadline)


def test_tensorboard_catches_up_with_a_checkpoint_and_forgets_lost_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "_MAX_FILE_BYTES", 1)
    for number, history, steps in (1, [], [1, 2]), (2, [1, 2, 3, 4], [5, 6, 7, 8]), (3, [1, 2, 3, 4, 5], [6]):
        close(attempt(tensorboard.TensorBoard(LocalStore(tmp_path), "logs", "id", number, 0), steps, history))
    assert board(tmp_path / "logs", "loss") == [(n + 1, pytest.approx(v)) for n, v in enumerate([1.1, 2, 3, 4, 5, 6.3])]
    assert all(math.isnan(value) for _, value in board(tmp_path / "logs", "bad"))


def test_a_reader_that_holds_the_event_file_open_sees_it_grow(tmp_path):
    tracker = tensorboard.TensorBoard(LocalStore(tmp_path), "logs", "id", 1, 0)
    tracker.open(0)
    tracker.flush()
    with next(tmp_path.glob("logs/*tfevents*")).open("rb") as file:
        file.read()
        tracker.write(1, {"loss": 2.0}, {})
        tracker.flush()
        assert b"loss" in file.read()


def test_wandb_is_sent_the_steps_that_a_killed_job_still_owed_it(tmp_path, monkeypatch):
    """Offline runs never count as resumed, so the service's answer is made up."""
    run = mock.Mock(resumed=True, offline=False, summary={"step": 2})
    monkeypatch.setattr(wandb, "init", mock.Mock(return_value=run))
    close(attempt(WandB(WandBConfig(), "id", 2, tmp_path, {"run_name": "a"}), [5], history=[1, 2, 3, 4]))
    assert [call.args[0]["step"] for call in run.log.call_args_list] == [3, 4, 5]


class Faulty(Tracker):
    name, attempt, flush_interval = "Faulty", 0, 0

    def __init__(self, method, fault):
        self.method, self.fault, self.steps, self.reached = method, fault, [], threading.Event()

    def _enter(self, method):
        if method == self.method:
            self.reached.set()
            self.fault()

    def open(self, step):
        self._enter("open")
        return step + 1

    def write(self, step, scalars, histograms):
        self._enter("write")
        self.steps.append(step)

    def flush(self):
        self._enter("flush")

    def close(self, finished):
        self._enter("close")


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(logging.getLogger("dalsegno"), "warning", said.append)
    return said


@pytest.mark.parametrize("method", ["open", "write", "flush", "close"])
def test_a_tracker_that_raises_is_named_once(method, warnings):
    for _ in range(2):  # as after a rollback
        logger = attempt(tracker := Faulty(method, lambda: 1 / 0), range(1, 4))
        assert method == "close" or tracker.reached.wait(20)
        close(logger)
    assert [text.partition(":")[0] for text in warnings] == ["Faulty failed (ZeroDivisionError"]
    assert tracker.steps == ([1, 2, 3] if method in ("flush", "close") else [])


@pytest.mark.parametrize("method", ["open", "write"])
def test_a_tracker_that_hangs_holds_up_nothing_and_gets_its_rows_later(method, warnings, monkeypatch):
    release = threading.Event()
    logger = attempt(tracker := Faulty(method, release.wait), [1])
    assert tracker.reached.wait(20)
    monkeypatch.setattr(background_logger, "STUCK_AFTER", 0)
    for step in range(2, 100):
        logger.log_step(step, {"loss": 1})
    close(logger, patience=0.1)
    assert len(warnings) == 1 and "not keeping up" in warnings[0] and not tracker.steps
    release.set()
    close(logger)
    assert tracker.steps == list(range(1, 100))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"bad key {KEY}.", "bad key REDACTED."),
        ("at https://me:p@ss@host/a@b", "at https://REDACTED@host/a@b"),
        ("s3://AKIA:ab/cd+ef@bucket/run", "s3://REDACTED@bucket/run"),
        ("https://ghp_abc@host/repo", "https://REDACTED@host/repo"),
        ("(az://c/run?sv=2024&sig=a%2Fb).", "(az://c/run?REDACTED)."),
        ("https://h/k?X-Amz-Date=1&X-Amz-Signature=ff is gone", "https://h/k?REDACTED is gone"),
        ("AccountName=a;AccountKey=a2V5==;x", "AccountName=a;AccountKey=REDACTED;x"),
        ("the key abc/def+ghi, or abc%2Fdef%2Bghi", "the key REDACTED, or REDACTED"),
        ("http://host:9000/a@b s3://b/part-?/lang=en https://h/?page=2 me@host <|endoftext|> /my/token", None),
    ],
)
def test_what_is_redacted(text, expected, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=a;AccountKey=abc/def+ghi")
    monkeypatch.setenv("EOS_TOKEN", "<|endoftext|>")
    monkeypatch.setenv("HF_TOKEN_PATH", "/my/token")
    assert redact({"a": [text, 1], "api_key": "x"}) == {"a": [expected or text, 1], "api_key": "REDACTED"}


def test_a_config_without_credentials_stays_as_it_is():
    for recipe in recipes():
        settings = load_config(recipe).model_dump(mode="json")
        assert redact(settings) == settings


def test_messages_errors_and_results_are_redacted(capsys):
    messages._PrintHandler("stdout").emit(logging.makeLogRecord({"msg": f"a {KEY}", "levelno": logging.WARNING}))
    messages.report_error(UserError(f"b {KEY}"))
    show({"c": KEY}, as_json=False)
    assert capsys.readouterr() == ("Warning: a REDACTED\nc: REDACTED\n", "Error: b REDACTED\n")


@pytest.mark.parametrize(("enum", "is_shown"), [("KernelPreference", False), ("UsersOwn", True)])
def test_only_the_notices_about_torchaos_enums_are_silenced(enum, is_shown):
    notice = f"<enum '{enum}'> is an Enum subclass. Calling register_constant() on Enum subclasses is deprecated."
    assert messages._is_not_torchao_enum_notice(logging.makeLogRecord({"msg": notice})) == is_shown
