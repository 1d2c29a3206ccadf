"""Object stores on loopback, for the benchmarks and the tests. `Gate` is a proxy that injects faults."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.gate import CREDENTIALS, Gate
from dalsegno.launch.launcher import free_port

__all__ = ["BUCKET", "CREDENTIALS", "Gate", "s3_client", "s3_server"]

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
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        port = free_port()
        seaweedfs = os.environ.get("DALSEGNO_WEED")
        if seaweedfs:
            command = _seaweedfs_command(seaweedfs, Path(folder), port)
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | CREDENTIALS)
        try:
            s3 = s3_client(port)
            deadline = time.monotonic() + 120
            while not _is_ready(s3):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The S3 server did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.3)
            yield port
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
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        f"-s3.config={s3_config}",
    ]
    for service in ("master", "volume", "filer"):
        command += [f"-{service}.port={free_port()}", f"-{service}.port.grpc={free_port()}"]
    return command
