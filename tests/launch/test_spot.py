"""Spot notices, from a mock of the three metadata services on loopback."""

import email.utils
import functools
import json
import threading
import time
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from callbacks.stop_coordinator import StopCoordinator
from dalsegno.launch import spot
from dalsegno.launch.notes import NOTES_VARIABLE, read_note
from dalsegno.training.signals import StopRequest
from tests.harness import assert_identical
from tests.hooks import At

NOW = 1_800_000_000


class Metadata(BaseHTTPRequestHandler):
    """Answers as the clouds' manuals say, and refuses a request without the header that they require."""

    def do_PUT(self):
        has_lifetime = "X-aws-ec2-metadata-token-ttl-seconds" in self.headers
        self.answer(200 if self.path == "/latest/api/token" and has_lifetime else 400, "the-token")

    def do_GET(self):
        has_notice = self.server.notice_file.exists()
        path = self.path.partition("?")[0]
        if path == "/latest/meta-data/spot/instance-action" and self.headers["X-aws-ec2-metadata-token"] == "the-token":
            when = datetime.fromtimestamp(self.server.now + 120, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
            self.answer(200 if has_notice else 404, json.dumps({"action": "terminate", "time": when}))
        elif path == "/computeMetadata/v1/instance/preempted" and self.headers["Metadata-Flavor"] == "Google":
            self.answer(200, "TRUE" if has_notice else "FALSE")
        elif path == "/metadata/instance/compute/name" and self.headers["Metadata"] == "true":
            self.answer(200, "pool_3")
        elif path == "/metadata/scheduledevents" and self.headers["Metadata"] == "true":
            events = [self.event("Freeze", "pool_3", 5), self.event("Preempt", "pool_30", 10)]
            events += [self.event("Preempt", "pool_3", 25)] * has_notice
            self.answer(200, json.dumps({"DocumentIncarnation": 1, "Events": events}))
        else:
            self.answer(401, "")

    def event(self, kind, machine, seconds):
        not_before = email.utils.formatdate(self.server.now + seconds, usegmt=True)
        return {"EventType": kind, "Resources": [machine], "NotBefore": not_before}

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def service(tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "")
    with ThreadingHTTPServer(("127.0.0.1", 0), Metadata) as server:
        server.notice_file = tmp_path / "notice"
        server.now = time.time()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("cloud", "seconds"), [("aws", 120), ("gcp", 30), ("azure", 25)])
def test_each_clouds_notice_gives_its_deadline(service, monkeypatch, cloud, seconds):
    service.now = NOW
    monkeypatch.setattr(spot.time, "time", lambda: NOW)
    client = spot.SERVICES[cloud](service.url)
    assert client.seconds_left() is None
    service.notice_file.touch()
    assert client.seconds_left() == seconds


def test_a_failing_service_is_reported_once_and_still_heard(monkeypatch):
    class Failing:
        url = "the address"
        calls = 0

        def seconds_left(self):
            self.calls += 1
            if self.calls < 10:
                raise ConnectionRefusedError
            return -3.0

    errors = []
    monkeypatch.setattr(spot, "POLL_INTERVAL", 0)
    monkeypatch.setattr(spot.log, "error", errors.append)
    assert spot.wait_for_notice(Failing()) == 0
    assert len(errors) == 1 and "the address gives no usable answer" in errors[0]


def test_the_earliest_deadline_holds(monkeypatch):
    monkeypatch.setenv("DALSEGNO_GRACE", "300")
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    stop = StopRequest()
    for seconds_left, expected in [(None, 300), (25, 25), (120, 25)]:
        stop.request(seconds_left)
        assert stop.grace_left() == expected


def announce_and_wait(notice_file, state):
    notice_file.touch()
    coordinator = next(callback for callback in state.callbacks if isinstance(callback, StopCoordinator))
    while not any(applies() for applies in coordinator.reasons.values()):
        time.sleep(0.02)


def test_a_notice_saves_the_step_and_tells_the_launcher(new_run, reference, service, tmp_path):
    run = new_run("spot_notice=aws", f"spot_notice_url={service.url}")
    hooks = [At(3, functools.partial(announce_and_wait, service.notice_file))]
    run.train(hooks=hooks, code=75, ranks=2, environment=lambda rank: {NOTES_VARIABLE: str(tmp_path)})
    assert run.saved_steps()[-1] == 3 and "aws takes this machine back" in run.output
    note = read_note(tmp_path, 0)
    assert note.node_is_leaving and not note.is_final
    service.notice_file.unlink()
    assert_identical(run.train(ranks=2), reference(ranks=2))
