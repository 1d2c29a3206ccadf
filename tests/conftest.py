import contextlib
import json
import os
import random
import uuid

import pytest
import torch

from benchmarks.servers import BUCKET, CREDENTIALS, Gate, s3_server
from tests.harness import FORKS, PRELOADED, Run, prepare
from tests.rehearsal import driver, gpu_tests

# No test may reach a real store: without a server of its own, it meets a closed port on loopback.
os.environ.update(CREDENTIALS, AWS_ENDPOINT_URL="http://127.0.0.1:1", OMP_NUM_THREADS="1")
os.environ["DALSEGNO_STORE_TIMEOUT"] = "0s"
# Compilation takes a fraction of the time without workers, which each import torch, and without vectorised C++.
os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_VEC_ISA_OK="0")
# Imports in the fork server ask whether there is a GPU. Asking CUDA itself would lock the forked ranks out of it.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
for name in ("AWS_PROFILE", "AWS_SESSION_TOKEN", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)
torch.set_num_threads(1)
# Hypothesis draws constants from whichever of our modules are imported so far. With them, even a derandomized test
# would get other examples after other tests.
with contextlib.suppress(ImportError):  # a GPU host, which runs only the tests marked `gpu`, may lack it
    from hypothesis.internal.conjecture import providers

    providers.is_local_module_file = lambda path: False
ON_STAND_IN = driver.is_loaded()
if ON_STAND_IN:
    FORKS.set_forkserver_preload(["tests.rehearsal.preload", *PRELOADED])


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("rehearsal") and not ON_STAND_IN:
        pytest.skip("`make rehearse` runs it, on the stand-in driver")


@pytest.fixture(autouse=True)
def _gpu_tests_on_the_stand_in(request, monkeypatch):
    if ON_STAND_IN and request.node.get_closest_marker("gpu"):
        gpu_tests.adapt(monkeypatch)


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DALSEGNO_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def _no_waiting_for_stores(monkeypatch):
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "0s")  # again, since a run sets it to its own `store_timeout`


@pytest.fixture
def one_rank_group():
    """A process group of this process alone."""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def documents():
    rng = random.Random(0)
    words = ["the", "cat", "sat", "on", "a", "mat", "and", "naïve", "dog", "ran", "東京", "away"]
    return [" ".join(rng.choices(words, k=rng.randint(2, 12))) + "." for _ in range(40)]


@pytest.fixture(scope="session")
def corpus(documents, tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    return path


@pytest.fixture(scope="session")
def dataset(corpus):
    """Small enough that six steps of 12 rows cross an epoch's end, with row counts that divide by nothing."""
    report = prepare([corpus], corpus.parent / "data", seq_len=16, val_fraction=0.25, shard_size=1000)
    assert 24 < report["splits"]["train"]["rows"] < 72
    assert report["splits"]["train"]["rows"] % 12 and report["splits"]["val"]["rows"] % 4
    return corpus.parent / "data"


@pytest.fixture
def new_run(dataset, tmp_path):
    """Makes runs of a small model; the arguments are overrides that hold for each of its launches."""
    return lambda *overrides, **options: Run(tmp_path / uuid.uuid4().hex[:6], dataset, overrides, **options)


@pytest.fixture(scope="session")
def reference(dataset, tmp_path_factory):
    """An unbroken run with the given overrides, trained once."""
    done = {}

    def get(*overrides, ranks=1):
        if (overrides, ranks) not in done:
            done[overrides, ranks] = Run(tmp_path_factory.mktemp("reference"), dataset, overrides).train(ranks=ranks)
        return done[overrides, ranks]

    return get


@pytest.fixture(scope="session")
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def gate(s3_port, monkeypatch):
    """The way to this test's S3 server, for this process and those it starts."""
    with contextlib.closing(Gate(s3_port)) as gate:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gate.environment["AWS_ENDPOINT_URL"])
        yield gate


@pytest.fixture
def url(gate):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"
