"""What every kind of store promises, on a local folder and on stand-ins for the three clouds."""

import contextlib
import os
import random
import uuid
from pathlib import Path

import pytest

from benchmarks.gate import GcsGate
from benchmarks.servers import BUCKET, azurite_server
from llm.errors import UserError
from llm.stores import open_store
from tests.harness import ADAM, assert_identical
from tests.hooks import stop_after

AZURITE_OF_CI = Path(__file__).parents[2] / ".tools/azurite/node_modules/.bin/azurite-blob"
CLOUDS = ["s3", "gs", "az"]
every_store = pytest.mark.parametrize("location", ["local", *CLOUDS], indirect=True)


@pytest.fixture(scope="session")
def azure_connection_string():
    program = os.environ.get("DALSEGNO_AZURITE")
    if not program and not AZURITE_OF_CI.exists():
        pytest.skip("needs Azurite: `.ci/run` installs it, or name its azurite-blob in DALSEGNO_AZURITE")
    with azurite_server(program or str(AZURITE_OF_CI)) as connection_string:
        yield connection_string


@pytest.fixture
def location(request, tmp_path, monkeypatch):
    """An empty folder in the kind of store that the test's parameter names."""
    for name in list(os.environ):
        if name.startswith(("AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    if request.param == "local":
        yield str(tmp_path / "store")
    elif request.param == "s3":
        yield request.getfixturevalue("url")
    elif request.param == "az":
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", request.getfixturevalue("azure_connection_string"))
        yield f"az://{BUCKET}/{uuid.uuid4().hex}"
    else:
        with contextlib.closing(GcsGate(request.getfixturevalue("s3_port"))) as gate:
            for name, value in gate.environment.items():
                monkeypatch.setenv(name, value)
            yield f"gs://{BUCKET}/{uuid.uuid4().hex}"


@every_store
def test_a_create_only_write_keeps_the_first_content(location):
    store = open_store(location)
    assert store.create("a/b", b"1") and not store.create("a/b", b"2")
    assert store.read("a/b") == b"1"
    store.write("a/b", b"3")
    assert store.read("a/b") == b"3"


@every_store
def test_listing_and_deleting(location, tmp_path):
    store = open_store(location)
    assert store.list() == {} and store.read_json("a.json") is None
    contents = {"a/b": b"1", "a/c/d e+f=é.json": b"22", "ab/c": b"333", "empty": b""}
    for key, data in contents.items():
        store.write(key, data)
    assert {key: entry.size for key, entry in store.list().items()} == {k: len(data) for k, data in contents.items()}
    assert {key: store.read(key) for key in store.list("a")} == {key: contents[key] for key in list(contents)[:2]}
    store.download("empty", tmp_path / "empty")
    assert (tmp_path / "empty").read_bytes() == store.open("empty").read() == b""

    store.delete(["a/b", "never", "empty"])
    assert sorted(store.list()) == ["a/c/d e+f=é.json", "ab/c"]
    for request in (store.read, store.open, lambda key: store.download(key, tmp_path / "gone")):
        with pytest.raises(FileNotFoundError):
            request("a/b")


@every_store
def test_a_file_of_several_parts_and_its_ranges(location, tmp_path):
    store = open_store(location)
    data = random.Random(0).randbytes(17 * 2**20)
    (tmp_path / "big").write_bytes(data)
    store.upload("big", tmp_path / "big", lambda: False)
    store.download("big", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == data
    with store.open("big") as file:
        assert file.seek(-3, os.SEEK_END) and file.read() == data[-3:]
        assert file.seek(2**24 - 2) and file.read(5) == data[2**24 - 2 : 2**24 + 3]


@pytest.mark.parametrize("location", CLOUDS, indirect=True)
def test_a_missing_bucket_is_not_an_empty_folder(location):
    store = open_store(location.replace(BUCKET, "absent"))
    with pytest.raises(UserError, match="does not exist"):
        store.list()


@pytest.mark.parametrize("location", ["gs", "az"], indirect=True)
def test_a_run_stops_and_resumes_on_a_new_machine_with_its_data_in_the_store(
    location, new_run, reference, dataset, tmp_path
):
    data = open_store(f"{location}/data")
    for key in open_store(dataset).list():
        data.upload(key, dataset / key)
    run = new_run(*ADAM, f"data.path={data.url}", url=f"{location}/run").train(hooks=stop_after(3), code=75)
    run.train(environment=lambda rank: {"DALSEGNO_CACHE": str(tmp_path / "other")})
    assert "Resuming from the checkpoint of step 3" in run.output
    assert_identical(run, reference(*ADAM))
