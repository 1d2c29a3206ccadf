"""One store against S3's errors, a slow link and other regions."""

import random
import threading

import pytest

from benchmarks.gate import Answer
from llm.errors import AccessDenied, Unavailable, UserError
from llm.stores import open_store, remote, retry, store_timeout
from llm.stores.base import UploadCancelled
from llm.stores.remote import Pace
from llm.stores.retries import Throttled, default_timeout

MIB = 2**20


@pytest.fixture
def two_parts(tmp_path, monkeypatch):
    """A file that is uploaded in two parts."""
    monkeypatch.setattr(remote, "PACES", (Pace(5 * MIB, 8, 120.0),))
    (tmp_path / "file").write_bytes(random.Random(0).randbytes(5 * MIB + 10))
    return tmp_path / "file"


def fail(error):
    raise error


def test_pauses_grow_differ_between_ranks_and_fill_the_whole_timeout(clock):
    histories = []
    for _ in range(2):
        random.seed(0)  # as training does, on every rank
        state = random.getstate()
        clock.pauses.clear()
        with pytest.raises(Unavailable, match=r"Down\. Gave up after 600 s"):
            retry(lambda: fail(Unavailable("Down.")), 600)
        assert random.getstate() == state
        histories.append(list(clock.pauses))
        assert sum(clock.pauses) == pytest.approx(600)
        assert clock.pauses[0] <= 0.5 and all(7.5 <= pause <= 15 for pause in clock.pauses[5:-1])
    assert histories[0] != histories[1]


def test_nested_retries_wait_once_and_the_timeout_counts_from_the_failure(clock):
    def long_work():
        clock.now += 3600
        retry(lambda: fail(Unavailable("Down.")))

    with pytest.raises(Unavailable, match=r"^Down\. Gave up after 60 s\.$"):
        retry(long_work, 60)
    assert sum(clock.pauses) == pytest.approx(60)


def test_a_pause_that_the_server_asks_for_is_kept_within_the_timeout(clock):
    with pytest.raises(Unavailable):
        retry(lambda: fail(Throttled("Busy.", retry_after=40)), 60)
    assert 40 < clock.pauses[0] <= 40.5 and len(clock.pauses) == 2 and sum(clock.pauses) == pytest.approx(60)


def test_the_default_timeout_comes_from_the_environment(monkeypatch):
    monkeypatch.delenv("DALSEGNO_STORE_TIMEOUT")
    assert default_timeout() == 600
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "1h30m")
    assert default_timeout() == 5400
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "5ba")
    with pytest.raises(UserError, match="DALSEGNO_STORE_TIMEOUT=5ba"):
        default_timeout()


def test_every_request_outlasts_throttling(url, gate, clock, tmp_path):
    store = open_store(url)
    (tmp_path / "up").write_bytes(b"uploaded")

    def throttled(request, only=""):
        gate.fault, gate.only = "SlowDown", only
        clock.pauses.clear()
        clock.on_pause = lambda: setattr(gate, "fault", None)
        with store_timeout(600):
            result = request()
        assert len(clock.pauses) == 1
        return result

    throttled(lambda: store.write("a", b"written"))
    assert throttled(lambda: store.create("b", b"created"))
    throttled(lambda: store.upload("c", tmp_path / "up"))
    assert throttled(lambda: store.read("a")) == b"written"
    assert throttled(lambda: store.open("b").read()) == b"created"
    throttled(lambda: store.download("c", tmp_path / "down"), only="GET")
    assert (tmp_path / "down").read_bytes() == b"uploaded"
    throttled(lambda: store.delete(["a"]))
    assert list(throttled(store.list)) == ["b", "c"]


@pytest.mark.parametrize(
    "fault",
    [
        "ConditionalRequestConflict",
        "OperationAborted",
        "IncompleteBody",
        "RequestTimeout",
        "BadDigest",
        409,
        429,
        Answer(403, "RequestTimeTooSkewed"),
        Answer(400, "KMS.ThrottlingException"),
    ],
    ids=str,
)
def test_a_passing_error_is_an_outage_whatever_its_status(url, gate, clock, fault):
    store = open_store(url)
    gate.fault, gate.only = fault, "PUT"
    for request in (store.write, store.create):
        with pytest.raises(Unavailable):
            request("key", b"value")
    clock.on_pause = lambda: setattr(gate, "fault", None)
    assert retry(lambda: store.create("key", b"value"), 60)


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        ("NotImplemented", UserError, "create-only writes"),
        ("AccessDenied", AccessDenied, r"\(AccessDenied\).*rights"),
        (403, AccessDenied, "403 Forbidden"),
        ("InvalidAccessKeyId", UserError, "does not accept the credentials"),
        (Answer(400, "EntityTooLarge"), UserError, r"for key \(EntityTooLarge\)"),
    ],
    ids=str,
)
def test_a_refusal_is_not_waited_for(url, gate, clock, fault, kind, message):
    store = open_store(url)
    gate.fault = fault
    with pytest.raises(kind, match=message) as raised:
        retry(lambda: store.create("key", b"value"), 600)
    assert raised.type is kind and not clock.pauses


def test_a_denied_head_is_access_denied_too(url, gate):
    gate.fault = "AccessDenied"
    with pytest.raises(AccessDenied):
        open_store(url).open("key")


def test_a_lost_upload_starts_again_but_a_throttled_part_is_repeated_alone(url, gate, clock, two_parts, monkeypatch):
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "10m")
    store = open_store(url)
    for fault, times, uploads in [("NoSuchUpload", 1, 2), ("SlowDown", 4, 1)]:
        gate.requests.clear()
        gate.fault, gate.only, gate.faults_left = fault, "partNumber=2", times
        store.upload(f"key-{times}", two_parts)
        assert sum("?uploads" in line for line in gate.requests) == uploads
        assert store.read(f"key-{times}") == two_parts.read_bytes()


def hold_writes_until_a_head(gate, answer_to_head=None):
    """Make writes take forever, up to the small request that asks whether the store is there."""
    probed = threading.Event()

    def hold(request):
        if request.method == "HEAD":
            probed.set()
            return answer_to_head
        if not probed.is_set():
            probed.wait()
            return "down"

    gate.on_request = hold


def test_after_a_timeout_the_pace_slows_and_on_a_fast_link_it_recovers(url, gate, clock, two_parts, monkeypatch):
    monkeypatch.setattr(remote, "PACES", (Pace(16 * MIB, 8, 0.1), Pace(5 * MIB, 1, 300.0)))
    monkeypatch.setattr(remote, "time", clock)  # by which the second upload takes no time
    store = open_store(url)
    hold_writes_until_a_head(gate)
    store.upload("key", two_parts)  # with a time-out of 0: a slow link is no outage
    assert store.read("key") == two_parts.read_bytes()
    assert sum("partNumber" in line for line in gate.requests) == 2
    assert store._pace_index == 0


def test_a_timeout_is_an_outage_if_small_requests_fail_too(url, gate, two_parts, monkeypatch):
    monkeypatch.setattr(remote, "PACES", (Pace(16 * MIB, 8, 0.1), Pace(5 * MIB, 1, 300.0)))
    store = open_store(url)
    hold_writes_until_a_head(gate, "down")
    with pytest.raises(Unavailable, match="timed out"):
        store.upload("key", two_parts)
    assert store._pace_index == 0


def test_a_download_may_take_any_time_while_bytes_arrive(url):
    options = open_store(url)._client.client_options
    assert (options["timeout"], options["read_timeout"]) == ("7days", "1m")


def test_an_upload_is_cancelled_in_mid_file(url, gate, two_parts):
    store = open_store(url)
    under_way = threading.Event()
    released = threading.Event()

    def hold_parts(request):
        if "partNumber" in request.path:
            under_way.set()
            released.wait()

    gate.on_request = hold_parts
    with pytest.raises(UploadCancelled):
        store.upload("key", two_parts, under_way.is_set)
    released.set()
    assert store.list() == {}


def test_the_region_comes_from_the_environment_and_then_the_profile(url, tmp_path, monkeypatch):
    (tmp_path / "aws").write_text(
        "[default]\nregion = eu-west-3\naws_access_key_id = dummy\naws_secret_access_key = dummy\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    for key_in_environment in ("dummy", ""):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key_in_environment)
        monkeypatch.setenv("AWS_REGION", "eu-west-1")
        monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-2")
        for variable, region in [("AWS_REGION", "eu-west-1"), ("AWS_DEFAULT_REGION", "eu-west-2")]:
            assert open_store(url)._client.config["region"] == region
            monkeypatch.delenv(variable)
        assert open_store(url)._client.config["region"] == "eu-west-3"


def test_a_bucket_in_another_region_is_followed(url, gate, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "ap-south-1")
    gate.region = "us-east-1"
    store = open_store(url)
    store.write("key", b"value")
    gate.requests.clear()
    assert store.read("key") == b"value" and len(gate.requests) == 1

    gate.fault = 301
    with pytest.raises(UserError, match=r"another region.*AWS_REGION"):
        open_store(url).read("key")
