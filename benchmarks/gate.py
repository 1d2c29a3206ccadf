"""An HTTP proxy on loopback that makes an object store slow, throttled or down, and lets its credentials expire."""

import contextlib
import http.client
import io
import random
import re
import shlex
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

CREDENTIALS = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# The HTTP status that S3 sends with each of these error codes.
S3_STATUSES = {
    "AccessDenied": 403,
    "BadDigest": 400,
    "ConditionalRequestConflict": 409,
    "ExpiredToken": 400,
    "IncompleteBody": 400,
    "InternalError": 500,
    "InvalidAccessKeyId": 403,
    "NoSuchUpload": 404,
    "NotImplemented": 501,
    "OperationAborted": 409,
    "RequestTimeout": 400,
    "SlowDown": 503,
}
_BUFFER_SIZE = 2**16
# A `credential_process`. Its session token says when it was issued and when it expires, for the gate to check.
_CREDENTIAL_PROCESS = """
import datetime, json, sys, time
issued = time.time()
expires = issued + float(sys.argv[1])
print(json.dumps({
    "Version": 1,
    "AccessKeyId": "dummy",
    "SecretAccessKey": "dummy",
    "SessionToken": f"{issued}/{expires}",
    "Expiration": datetime.datetime.fromtimestamp(expires, datetime.timezone.utc).isoformat(),
}))
"""


class Request(NamedTuple):
    """The head of an HTTP request."""

    method: str
    path: str  # with the query
    headers: http.client.HTTPMessage

    @property
    def line(self) -> str:
        return f"{self.method} {self.path}"


class Answer(NamedTuple):
    """A response that the gate sends in place of the server's."""

    status: int
    code: str = ""  # the error code in the XML body; without one, the body is empty
    headers: tuple[tuple[str, str], ...] = ()


# "down" drops the connection. Any other string is a key of `S3_STATUSES`, and a number is a bare HTTP status.
Fault = str | int | Answer


class Gate:
    """A proxy in front of the server on the port `target`. S3 clients reach it through `environment`.

    Its attributes may be changed at any time, from any thread.
    """

    def __init__(self, target: int) -> None:
        self.target = target
        self.fault: Fault | None = None
        self.only = ""  # the fault applies to requests whose first line contains this text
        self.fault_share = 1.0  # the fault applies to this share of those requests, drawn at random
        self.faults_left: int | None = None  # the fault applies this many more times; None sets no limit
        self.latency = 0.0  # seconds added to each request
        self.bandwidth: float | None = None  # bytes a second in each direction, shared by all connections
        self.region: str | None = None  # if set, a request that is signed for another region is redirected
        # Called before each request is passed on. It may block to hold the request, and may return a fault for it.
        self.on_request: Callable[[Request], Fault | None] | None = None
        self.requests: list[str] = []  # such as "PUT /bucket/key"
        self.expired_requests = 0  # how many were answered with ExpiredToken

        self._tokens_revoked_at = 0.0
        self._random = random.Random(0)
        self._lock = threading.Lock()
        self._link_free_at = {"up": 0.0, "down": 0.0}
        self._listener = socket.create_server(("127.0.0.1", 0))
        _, self.port = self._listener.getsockname()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = CREDENTIALS | {"AWS_ENDPOINT_URL": self.endpoint}
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def expiring_environment(self, folder: Path, lifetime: float) -> dict[str, str]:
        """Like `environment`, but a profile's `credential_process` issues credentials that last `lifetime` seconds.

        botocore runs the process again whenever less than 15 minutes are left.
        """
        script = folder / "credential_process.py"
        script.write_text(_CREDENTIAL_PROCESS)
        command = shlex.join([sys.executable, "-I", "-S", str(script), str(lifetime)])
        config = folder / "aws-config"
        config.write_text(f"[profile expiring]\ncredential_process = {command}\n")
        no_keys = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
        return self.environment | no_keys | {"AWS_CONFIG_FILE": str(config), "AWS_PROFILE": "expiring"}

    def expire_credentials(self) -> None:
        """Answer ExpiredToken to all credentials that were issued so far, whatever expiry they state."""
        self._tokens_revoked_at = time.time()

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
            threading.Thread(target=self._forward_responses, args=(server, client), daemon=True).start()
            try:
                with client.makefile("rb") as incoming:
                    while self._forward_request(incoming, client, server):
                        pass
            finally:
                server.shutdown(socket.SHUT_RDWR)

    def _forward_request(self, incoming: io.BufferedReader, client: socket.socket, server: socket.socket) -> bool:
        """Pass one request on, or answer it with a fault. Returns whether the connection stays open."""
        first_line = incoming.readline().decode()
        if not first_line.endswith("\n"):
            return False
        method, path, _ = first_line.split()
        request = Request(method, path, http.client.parse_headers(incoming))
        self.requests.append(request.line)
        time.sleep(self.latency)

        fault = self._choose_fault(request)
        if fault == "down":
            return False
        if fault is not None:
            client.sendall(_response(request, fault))
            while incoming.read1(_BUFFER_SIZE):  # closing with a request unread would reset the connection
                pass
            return False

        passed_on = self._for_server(request)
        headers = "".join(f"{name}: {value}\r\n" for name, value in passed_on.headers.items())
        server.sendall(f"{passed_on.line} HTTP/1.1\r\n{headers}\r\n".encode())
        bytes_left = int(request.headers.get("Content-Length", 0))
        while bytes_left:
            data = incoming.read1(min(bytes_left, _BUFFER_SIZE))
            if not data or not self._send(data, server, "up", client):
                return False
            if self.fault == "down" and self._fault_applies(request):  # an outage also cuts uploads under way
                return False
            bytes_left -= len(data)
        return True

    def _for_server(self, request: Request) -> Request:
        """The request as the server gets it. The server does not know the gate's session tokens."""
        if "x-amz-security-token" in request.headers:
            del request.headers["x-amz-security-token"]
            _sign_for_s3(request)
        return request

    def _forward_responses(self, server: socket.socket, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := server.recv(_BUFFER_SIZE):
                if not self._send(data, client, "down", client):
                    break
            client.shutdown(socket.SHUT_RDWR)

    def _send(self, data: bytes, receiver: socket.socket, direction: str, client: socket.socket) -> bool:
        """Send data no faster than `bandwidth` allows. Returns False if the client has hung up."""
        bandwidth = self.bandwidth
        if bandwidth is None:
            receiver.sendall(data)
            return True
        piece_size = max(1, int(bandwidth / 50))
        for start in range(0, len(data), piece_size):
            if _has_hung_up(client):  # what it left in the loopback's large buffers must not occupy the link
                return False
            piece = data[start : start + piece_size]
            with self._lock:
                sent_at = max(self._link_free_at[direction], time.monotonic()) + len(piece) / bandwidth
                self._link_free_at[direction] = sent_at
            time.sleep(max(0.0, sent_at - time.monotonic()))
            receiver.sendall(piece)
        return True

    def _choose_fault(self, request: Request) -> Fault | None:
        on_request = self.on_request
        if on_request is not None and (chosen := on_request(request)) is not None:
            return chosen
        fault = self.fault
        if fault and self._fault_applies(request):
            return fault
        if self._has_expired(request):
            self.expired_requests += 1
            return "ExpiredToken"
        if self.region is not None and _signed_region(request) != self.region:
            return Answer(301, "PermanentRedirect", (("x-amz-bucket-region", self.region),))
        return None

    def _fault_applies(self, request: Request) -> bool:
        with self._lock:
            if self.only not in request.line or self.faults_left == 0 or self._random.random() >= self.fault_share:
                return False
            if self.faults_left is not None:
                self.faults_left -= 1
            return True

    def _has_expired(self, request: Request) -> bool:
        times = re.fullmatch(r"([\d.]+)/([\d.]+)", request.headers.get("x-amz-security-token", ""))
        if times is None:
            return False
        issued, expires = map(float, times.groups())
        return issued < self._tokens_revoked_at or expires < time.time()


class GcsGate(Gate):
    """A stand-in for Google Cloud Storage, in front of an S3 server.

    obstore uses Google's XML API, whose uploads fake-gcs-server refuses. For obstore's requests that API is S3's,
    apart from the authorization and the header of a create-only write, which this gate translates.
    """

    def __init__(self, target: int) -> None:
        super().__init__(target)
        self.environment = {"GOOGLE_BASE_URL": self.endpoint, "GOOGLE_BEARER_TOKEN": "dummy"}

    def _choose_fault(self, request: Request) -> Fault | None:
        if request.headers["Authorization"] != "Bearer dummy":
            return Answer(401, "AuthenticationRequired")
        return super()._choose_fault(request)

    def _for_server(self, request: Request) -> Request:
        if request.headers["x-goog-if-generation-match"] == "0":
            request.headers["If-None-Match"] = "*"
        request.headers["x-amz-content-sha256"] = "UNSIGNED-PAYLOAD"
        # A signature for S3 needs the URL in one exact encoding.
        path, _, query = request.path.partition("?")
        path = quote(unquote(path))
        if query:
            path += "?" + urlencode(parse_qsl(query, keep_blank_values=True), quote_via=quote)
        request = request._replace(path=path)
        _sign_for_s3(request)
        return request


def _has_hung_up(client: socket.socket) -> bool:
    """Whether the client has closed its end, even if data from it is still unread. Only Linux tells."""
    if not hasattr(socket, "TCP_INFO"):
        return False
    established = 1
    return client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != established


def _signed_region(request: Request) -> str | None:
    scope = re.search(r"Credential=[^/]*/\d+/([^/]+)/", request.headers.get("Authorization", ""))
    return scope[1] if scope else None


def _response(request: Request, fault: Fault) -> bytes:
    if isinstance(fault, str):
        fault = Answer(S3_STATUSES[fault], fault)
    elif isinstance(fault, int):
        fault = Answer(fault)
    body = ""
    if fault.code and request.method != "HEAD":
        body = f"<Error><Code>{fault.code}</Code><Message>A fault from the gate.</Message></Error>"
    headers = [*fault.headers, ("Content-Length", str(len(body))), ("Connection", "close")]
    head = "".join(f"{name}: {value}\r\n" for name, value in headers)
    return f"HTTP/1.1 {fault.status} Fault\r\n{head}\r\n{body}".encode()


def _sign_for_s3(request: Request) -> None:
    """Replace the request's authorization by a signature with the dummy keys."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    class SamePayload(S3SigV4Auth):
        def payload(self, _: Any) -> str:
            return request.headers["x-amz-content-sha256"]

    url = f"http://{request.headers['Host']}{request.path}"
    signed = AWSRequest(request.method, url, dict(request.headers.items()))
    SamePayload(Credentials("dummy", "dummy"), "s3", "us-east-1").add_auth(signed)
    for name in ("Authorization", "X-Amz-Date"):
        del request.headers[name]
        request.headers[name] = signed.headers[name]
