"""Building obstore clients. Data and checkpoints both use these, so one set of credentials serves both."""

import os
import threading
from datetime import timedelta
from typing import Any, NamedTuple

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from llm.errors import UserError
from llm.stores.aws import find_region, s3_settings
from llm.stores.failures import Failure
from llm.stores.gcs import gcs_settings

CONNECT_TIMEOUT = 10.0  # seconds
STALL_TIMEOUT = 60.0  # seconds without a byte, after which a download has failed

# obstore's settings for the fields of a connection string, and for the variables of Azure's own command line.
_AZURE_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}
_AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}


class Limits(NamedTuple):
    """How long a client waits, in seconds."""

    # For one whole request. Without it, a request may take any time while its response keeps arriving.
    # Uploads need it, because obstore cannot see whether they advance.
    request_timeout: float | None = None
    # For obstore's own retries of one request. They are normally over within a second, and `retry` does the waiting.
    # But when one part of an upload or one page of a listing fails, only obstore can repeat that alone.
    retry_timeout: float = 0.0


class Connection:
    """The obstore clients for one URL, and the credentials and the region that they share. Thread-safe."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._scheme, _, path = url.partition("://")
        self._bucket, _, self._prefix = path.partition("/")
        if self._scheme not in _CLOUDS or not self._bucket:
            raise UserError(
                f"{url} is not a store. Give a folder, s3://bucket/..., gs://bucket/... or az://container/..."
            )
        self._lock = threading.Lock()
        self._settings: dict[str, Any] | None = None
        self._found_region: str | None = None
        self._clients: dict[Limits, Any] = {}

    def client(self, limits: Limits) -> Any:
        """A client whose credentials are valid, as far as their source knows."""
        with self._lock:
            if self._settings is None:
                _, read_settings = _CLOUDS[self._scheme]
                self._settings = read_settings(self._bucket)
            if provider := self._settings.get("credential_provider"):
                provider()  # renewed here, since an error inside obstore would lose its type
            if limits not in self._clients:
                self._clients[limits] = self._build(self._settings, limits)
            return self._clients[limits]

    def reload_credentials(self, refused_client: Any) -> None:
        """Have the next client find its credentials anew, unless another thread has already seen to that."""
        with self._lock:
            if self._is_current(refused_client):
                self._settings = None
                self._clients.clear()

    def follow_region(self, redirected_client: Any) -> None:
        """Have the next client use the region that the bucket names, unless another thread has already seen to that."""
        with self._lock:
            if self._scheme == "s3" and self._settings is not None and self._is_current(redirected_client):
                self._found_region = find_region(self._bucket, self._settings)
                self._clients.clear()

    def _is_current(self, client: Any) -> bool:
        return any(client is current for current in self._clients.values())

    def _build(self, settings: dict[str, Any], limits: Limits) -> Any:
        store_class, _ = _CLOUDS[self._scheme]
        if self._found_region:
            settings = settings | {"region": self._found_region}
        try:
            return store_class(
                self._bucket,
                prefix=self._prefix.strip("/") or None,
                client_options=_client_options(limits),
                retry_config=_retry_config(limits),
                **settings,
            )
        except (exceptions.BaseError, ValueError) as error:
            raise UserError(f"{self._url} cannot be opened: {Failure(error).summary}.") from None


def _client_options(limits: Limits) -> dict[str, Any]:
    options = {"allow_http": True, "connect_timeout": timedelta(seconds=CONNECT_TIMEOUT)}
    if limits.request_timeout is None:
        return options | {"timeout": timedelta(days=7), "read_timeout": timedelta(seconds=STALL_TIMEOUT)}
    return options | {"timeout": timedelta(seconds=limits.request_timeout)}


def _retry_config(limits: Limits) -> dict[str, Any]:
    backoff = {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=5)}
    if limits.retry_timeout == 0:
        return {"max_retries": 3, "retry_timeout": timedelta(seconds=1), "backoff": backoff | {"base": 2}}
    retry_timeout = timedelta(seconds=limits.retry_timeout)
    return {"max_retries": 100, "retry_timeout": retry_timeout, "backoff": backoff | {"base": 4}}


def _azure_settings(container: str) -> dict[str, Any]:
    """The arguments of obstore's `AzureStore`. obstore itself renews the tokens of an application or an identity."""
    settings = {}
    for pair in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        field, _, value = pair.partition("=")
        if field in _AZURE_FIELDS:
            settings[_AZURE_FIELDS[field]] = value
    for variable, setting in _AZURE_VARIABLES.items():
        if os.environ.get(variable):
            settings.setdefault(setting, os.environ[variable])
    return settings


# For each scheme: obstore's class, and the function that finds its arguments for a bucket.
_CLOUDS: dict[str, Any] = {
    "s3": (S3Store, s3_settings),
    "gs": (GCSStore, gcs_settings),
    "az": (AzureStore, _azure_settings),
}
