"""An S3 server on loopback, and a proxy in front of it that injects faults. The tests use them too."""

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
_BUFFER_SIZE = 2**16
_REQUEST_STARTS = (b"GET /", b"PUT /", b"POST /", b"HEAD /", b"DELETE /")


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


class Gate:
    """A TCP proxy in front of the server on the port `target`. Clients reach it through `environment`.

    Set `fault` to "down" to have it drop connections, or to an HTTP status to have it answer with that.
    """

    def __init__(self, target: int) -> None:
        self.target = target
        self.fault: str | int | None = None
        self.only = ""  # the fault applies to requests whose first line contains this text
        self.requests: list[str] = []  # such as "PUT /bucket/key"
        self._listener = socket.create_server(("127.0.0.1", 0))
        _, port = self._listener.getsockname()
        self.environment = CREDENTIALS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept_connections(self) -> None:
        with contextlib.suppress(OSError):  # the listener was closed
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self.target)) as server:
            for connection in (client, server):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_forward_responses, args=(server, client), daemon=True).start()
            self._forward_requests(client, server)
            server.shutdown(socket.SHUT_RDWR)

    def _forward_requests(self, client: socket.socket, server: socket.socket) -> None:
        """Pass the client's bytes on, until it closes the connection or a fault applies."""
        request_line = ""
        while data := client.recv(_BUFFER_SIZE):
            if data.startswith(_REQUEST_STARTS):
                request_line = data[: data.find(b" HTTP/")].decode()
                self.requests.append(request_line)
            fault = self.fault  # read once, because another thread sets it
            if fault and self.only in request_line:
                if fault != "down":
                    _answer_with_status(client, fault)
                return
            server.sendall(data)


def _answer_with_status(client: socket.socket, status: str | int) -> None:
    client.sendall(f"HTTP/1.1 {status} Fault\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
    while client.recv(_BUFFER_SIZE):  # closing with a request unread would reset the connection
        pass


def _forward_responses(server: socket.socket, client: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := server.recv(_BUFFER_SIZE):
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)
