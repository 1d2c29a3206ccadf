"""An S3 server on loopback, and a gate in front of it that can fail. The tests use them too."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dalsegno.launch.launcher import free_port

BUCKET = "bucket"
CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def client(port: int) -> Any:
    import boto3
    from botocore.config import Config

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    config = Config(retries={"max_attempts": 1}, connect_timeout=2, read_timeout=20)
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", config=config, **keys)


@contextlib.contextmanager
def s3_server() -> Iterator[int]:
    """Yields the port of moto, or of SeaweedFS where DALSEGNO_WEED names its program. It has one empty bucket."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        port, weed = free_port(), os.environ.get("DALSEGNO_WEED")
        moto = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
        command = _weed(weed, Path(folder), port) if weed else moto
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | CREDENTIALS)
        try:
            s3, deadline = client(port), time.monotonic() + 120
            while not _is_ready(s3):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"The S3 server did not start:\n{Path(log.name).read_text()[-2000:]}")
                time.sleep(0.3)
            yield port
        finally:
            server.kill()
            server.wait()


def _is_ready(s3: Any) -> bool:
    from botocore.exceptions import BotoCoreError, ClientError

    with contextlib.suppress(BotoCoreError, ClientError):
        if not s3.list_buckets().get("Buckets"):
            s3.create_bucket(Bucket=BUCKET)
        return bool(s3.put_object(Bucket=BUCKET, Key="ready", Body=b"x" * 4096))
    return False


def _weed(program: str, folder: Path, s3_port: int) -> list[str]:
    identity = {"name": "tests", "credentials": [{"accessKey": "dummy", "secretKey": "dummy"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
    ports = [f"-{name}={free_port()}" for name in (*names, "s3.port.grpc")]
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.peers=none",
        "-volume.max=100",
    ]
    s3 = ["-s3", f"-s3.port={s3_port}", "-s3.port.iceberg=0", f"-s3.config={folder / 's3.json'}"]
    return [program, "server", f"-dir={folder}", "-master.volumeSizeLimitMB=512", *options, *ports, *s3]


class Gate:
    """Passes connections on to a port. With `fault` set it drops them ("down") or answers with that HTTP status."""

    def __init__(self, target: int) -> None:
        self.target = target
        self.fault: str | int | None = None
        self.requests: list[str] = []  # such as "PUT /bucket/key"
        self.only = ""  # the fault applies to requests whose line holds this text
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.environment = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._listener.getsockname()[1]}"}
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_copy, args=(far, near), daemon=True).start()
            line = ""
            while data := near.recv(2**16):
                if data.startswith((b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")):
                    self.requests.append(line := data[: data.find(b" HTTP/")].decode())
                if (fault := self.fault) and self.only in line:
                    if fault != "down":
                        near.sendall(
                            f"HTTP/1.1 {fault} Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode()
                        )
                        while near.recv(2**16):
                            pass
                    break
                far.sendall(data)
            far.shutdown(socket.SHUT_RDWR)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            target.sendall(data)
        target.shutdown(socket.SHUT_RDWR)
