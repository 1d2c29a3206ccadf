"""Credentials that expire, on all three clouds. Every token service is a server on loopback."""

import contextlib
import http.server
import json
import threading
from datetime import UTC, datetime, timedelta

import pytest

from benchmarks.gate import Answer, Gate
from llm.errors import Unavailable, UserError
from llm.stores import open_store, renewal, retry


@pytest.fixture
def role(gate, tmp_path, monkeypatch):
    """AWS credentials that last 20 minutes, from a `credential_process`. Returns the process's script."""
    for name, value in gate.expiring_environment(tmp_path, lifetime=1200).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "credential_process.py"


def test_obstore_gets_the_true_expiry_of_aws_credentials(url, role):
    credential = open_store(url)._client.credential_provider()
    true_expiry = float(credential["token"].partition("/")[2])
    assert true_expiry - 60 < credential["expires_at"].timestamp() <= true_expiry


def test_credentials_are_renewed_at_half_their_time_and_serve_while_their_source_is_down(monkeypatch):
    start = datetime(2030, 1, 1, tzinfo=UTC)
    minute = 0
    monkeypatch.setattr(renewal, "_now", lambda: start + timedelta(minutes=minute))

    def fetch():
        if 31 < minute < 100:
            raise Unavailable("Down.")
        return {"issued": minute, "expires_at": start + timedelta(minutes=minute + 60)}

    provider = renewal.RenewingProvider(fetch)
    for minute, issued in [(29, 0), (31, 31), (62, 31), (90, 31)]:  # noqa: B007
        assert provider()["issued"] == issued
    minute = 91
    with pytest.raises(Unavailable):
        provider()
    minute = 100
    assert provider()["issued"] == 100


def test_each_kind_of_request_renews_an_expired_token_at_once(url, gate, role, tmp_path):
    store = open_store(url)
    requests = [
        lambda: store.write("key", b"value"),
        lambda: store.download("key", tmp_path / "copy"),  # starts with a HEAD, whose response has no error code
        store.list,
        lambda: store.delete(["key"]),
    ]
    for request in requests:
        gate.expire_credentials()
        gate.expired_requests = 0
        request()
        assert gate.expired_requests > 0
    assert (tmp_path / "copy").read_bytes() == b"value" and store.list() == {}


def test_a_source_of_credentials_that_fails_is_an_outage(url, gate, role, clock):
    store = open_store(url)
    store.write("key", b"value")
    script = role.read_text()
    role.write_text("raise SystemExit('the vault is sealed')")
    gate.expire_credentials()
    for request in (store.list, lambda: open_store(url)):
        with pytest.raises(Unavailable, match="the vault is sealed"):
            request()
    clock.on_pause = lambda: role.write_text(script)
    assert retry(lambda: store.read("key"), 600) == b"value"


def test_keys_that_another_program_rotates_in_a_file_are_read_again(url, gate, tmp_path, monkeypatch):
    def rotate(token):
        keys = f"aws_access_key_id = dummy\naws_secret_access_key = dummy\naws_session_token = {token}"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}\n")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    rotate("1/2")  # expired in 1970
    store = open_store(url)
    with pytest.raises(Unavailable, match=r"have expired \(ExpiredToken\)"):
        store.list()
    rotate("1/99999999999")
    assert store.list() == {}


@pytest.mark.parametrize("fault", ["InvalidAccessKeyId", Answer(403, "AuthenticationFailed"), 401], ids=str)
def test_credentials_that_stop_being_accepted_have_expired_and_are_no_mistake(url, gate, fault):
    store = open_store(url)
    store.list()
    gate.fault = fault
    with pytest.raises(Unavailable, match="have expired"):
        store.list()
    with pytest.raises(UserError, match="does not accept"):
        open_store(url).list()


class TokenService(http.server.BaseHTTPRequestHandler):
    """Issues numbered OAuth tokens for a POST, and serves an object to a GET with a token that it still accepts."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.issued += 1
        token = f"token-{self.server.issued}"
        answer = {"access_token": token, "token_type": "Bearer", "expires_in": self.server.lifetime}
        expiry = datetime.now(UTC) + timedelta(seconds=self.server.lifetime)
        answer |= {"accessToken": token, "expireTime": f"{expiry:%Y-%m-%dT%H:%M:%SZ}"}  # for impersonation
        self.answer(200, json.dumps(answer))

    def do_GET(self):
        token = self.headers["Authorization"].removeprefix("Bearer ")
        if int(token.removeprefix("token-")) <= self.server.revoked:
            self.answer(401, "<Error><Code>InvalidAuthenticationInfo</Code>The token is expired.</Error>")
        else:
            self.answer(200, token)

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Tue, 01 Jan 2030 00:00:00 GMT")
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def cloud(monkeypatch):
    """A `TokenService`, with a `gate` before it. A request to any other host meets a closed port on loopback."""
    for name in ("https_proxy", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), TokenService) as server:
        server.issued, server.revoked, server.lifetime = 0, 0, 3600
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with contextlib.closing(Gate(server.server_port)) as server.gate:
            yield server
        server.shutdown()


def google_credentials(kind, endpoint, folder):
    (folder / "subject").write_text("dummy")
    user = {"client_id": "dummy", "client_secret": "dummy", "refresh_token": "dummy"}
    # google-auth insists on Google's own host here. `open_with_tokens` sends all its requests to loopback instead.
    account = "https://iamcredentials.googleapis.com/v1/projects/-/serviceAccounts/dummy@dummy.iam.gserviceaccount.com"
    impersonation = {"service_account_impersonation_url": f"{account}:generateAccessToken"}
    federated = {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{endpoint}/token",
        "credential_source": {"file": str(folder / "subject")},
    }
    return {
        "federated": federated,
        "federated and impersonated": federated | impersonation,
        "federated user": user | {"type": "external_account_authorized_user", "token_url": f"{endpoint}/token"},
        "impersonated": impersonation
        | {"type": "impersonated_service_account", "source_credentials": user | {"type": "authorized_user"}},
    }[kind]


def open_with_tokens(kind, cloud, folder, monkeypatch):
    endpoint = cloud.gate.endpoint
    if kind == "azure":
        (folder / "subject").write_text("dummy")
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"AccountName=dummy;BlobEndpoint={endpoint}")
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", endpoint)
        monkeypatch.setenv("AZURE_CLIENT_ID", "dummy")
        monkeypatch.setenv("AZURE_TENANT_ID", "token")
        monkeypatch.setenv("AZURE_FEDERATED_TOKEN_FILE", str(folder / "subject"))
        return open_store("az://container")

    from google.auth.transport.requests import Request

    send = Request.__call__
    monkeypatch.setattr(Request, "__call__", lambda self, url, **options: send(self, f"{endpoint}/token", **options))
    (folder / "google.json").write_text(json.dumps(google_credentials(kind, endpoint, folder)))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(folder / "google.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", endpoint)
    return open_store("gs://bucket")


@pytest.mark.parametrize("kind", ["azure", "federated", "federated and impersonated", "federated user", "impersonated"])
def test_oauth_tokens_are_kept_while_valid_and_renewed_when_refused(kind, cloud, tmp_path, monkeypatch):
    store = open_with_tokens(kind, cloud, tmp_path, monkeypatch)
    first = store.read("key")
    assert first == store.read("key") == f"token-{cloud.issued}".encode()

    cloud.revoked = cloud.issued
    cloud.gate.fault, cloud.gate.only = 503, "/token"
    with pytest.raises(Unavailable):
        store.read("key")
    cloud.gate.fault = None
    assert store.read("key") == f"token-{cloud.issued}".encode() != first


def test_obstore_gets_the_true_expiry_of_a_google_token(cloud, tmp_path, monkeypatch):
    cloud.lifetime = 1200
    before = datetime.now(UTC)
    credential = open_with_tokens("federated", cloud, tmp_path, monkeypatch)._client.credential_provider()
    assert before <= credential["expires_at"] - timedelta(seconds=1200) <= datetime.now(UTC)


def test_an_azure_token_is_not_used_past_its_expiry(cloud, tmp_path, monkeypatch):
    cloud.lifetime = 0
    store = open_with_tokens("azure", cloud, tmp_path, monkeypatch)
    assert store.read("key") != store.read("key")


@pytest.mark.parametrize("kind", ["azure", "federated"])
def test_credentials_that_the_token_service_rejects_are_refused(kind, cloud, tmp_path, monkeypatch):
    cloud.gate.fault, cloud.gate.only = 400, "/token"
    with pytest.raises(UserError, match="credentials"):
        open_with_tokens(kind, cloud, tmp_path, monkeypatch).read("key")


@pytest.mark.parametrize("content", ["{", "[]", "{}", '{"type": "other"}', '{"type": "external_account"}', None])
def test_a_damaged_google_credential_file_is_named(content, cloud, tmp_path, monkeypatch):
    if content is not None:
        (tmp_path / "google.json").write_text(content)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", cloud.gate.endpoint)
    with pytest.raises(UserError, match=r"google\.json"):
        open_store("gs://bucket")
