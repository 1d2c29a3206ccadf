"""Object stores on loopback, for the benchmarks and the tests. `Gate` is a proxy that injects faults."""

import base64
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.gate import CREDENTIALS, Gate
from dalsegno.launch.launcher import free_port

__all__ = ["BUCKET", "CREDENTIALS", "Gate", "azurite_server", "s3_client", "s3_server"]

BUCKET = "bucket"


def s3_client(port: int) -> Any:
    """Return a boto3 client for the server on this loopback port."""
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=f"http://127.0.0.1:{port}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        region_name="us-east-1",
        config=Config(retries={"max_attempts": 1}, connect_timeout=2, read_timeout=20),
    )


@contextlib.contextmanager
def s3_server() -> Iterator[int]:
    """Run an S3 server with one bucket, and yield its port.

    The server is moto, or SeaweedFS if DALSEGNO_WEED names its program.
    """
    with tempfile.TemporaryDirectory() as folder:
        port = free_port()
        seaweedfs = os.environ.get("DALSEGNO_WEED")
        if seaweedfs:
            command = _seaweedfs_command(seaweedfs, Path(folder), port)
        else:
            command = [sys.executable, "-P", str(Path(__file__).with_name("moto_server.py")), str(port)]
        s3 = s3_client(port)
        with _running(command, CREDENTIALS, Path(folder), lambda: _is_ready(s3)):
            yield port


@contextlib.contextmanager
def azurite_server(program: str) -> Iterator[str]:
    """Run Azurite, Microsoft's emulator of Azure Blob Storage, with one container. Yields its connection string."""
    from azure.core.exceptions import AzureError, ResourceExistsError
    from azure.storage.blob import BlobServiceClient

    port = free_port()
    key = base64.b64encode(b"dummy").decode()
    connection_string = f"AccountName=dummy;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/dummy"
    service = BlobServiceClient.from_connection_string(connection_string, retry_total=0)

    def create_container() -> bool:
        try:
            service.create_container(BUCKET)
        except AzureError as error:
            return isinstance(error, ResourceExistsError)
        return True

    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    environment = {"AZURITE_ACCOUNTS": f"dummy:{key}"}
    with tempfile.TemporaryDirectory() as folder, _running(command, environment, Path(folder), create_container):
        yield connection_string


@contextlib.contextmanager
def _running(
    command: list[str], environment: dict[str, str], folder: Path, is_ready: Callable[[], bool]
) -> Iterator[None]:
    """Start a server that logs into `folder`, wait until it is ready, and kill it afterwards."""
    log = folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | environment)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{' '.join(command)} did not start:\n{log.read_text()[-2000:]}")
            time.sleep(0.3)
        yield
    finally:
        server.kill()
        server.wait()


def _is_ready(s3: Any) -> bool:
    """Try to create the bucket and to write to it."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket=BUCKET)
        s3.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096)
    except (BotoCoreError, ClientError):
        return False
    return True


def _seaweedfs_command(program: str, folder: Path, s3_port: int) -> list[str]:
    """Write SeaweedFS's credentials into `folder`, and return the command that runs it on loopback."""
    identity = {"name": "tests", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    s3_config = folder / "s3.json"
    s3_config.write_text(json.dumps({"identities": [identity]}))

    ports = list({free_port() for _ in range(20)} - {s3_port})  # the same free port may come up twice
    command = [
        program,
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.volumeSizeLimitMB=512",
        "-master.telemetry=false",
        "-master.peers=none",
        "-volume.max=100",
        "-s3",
        f"-s3.port={s3_port}",
        f"-s3.port.grpc={ports.pop()}",
        "-s3.port.iceberg=0",
        f"-s3.config={s3_config}",
    ]
    for service in ("master", "volume", "filer"):
        command += [f"-{service}.port={ports.pop()}", f"-{service}.port.grpc={ports.pop()}"]
    return command
