"""Google Cloud Storage's credentials."""

import contextlib
import json
import os
from collections.abc import Iterator
from datetime import UTC
from pathlib import Path
from typing import Any

from llm.errors import Unavailable, UserError
from llm.stores.renewal import Credential, RenewingProvider

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# obstore's own settings, which come before a file of application default credentials.
_OBSTORE_VARIABLES = (
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
    "SERVICE_ACCOUNT",
)
_TYPES_THAT_OBSTORE_READS = ("service_account", "authorized_user")


def gcs_settings(bucket: str) -> dict[str, Any]:
    """The arguments of obstore's `GCSStore`.

    obstore itself renews the tokens of a service account, of a user and of the machine. Federated and impersonated
    credentials go through google-auth.
    """
    path = _default_credentials_file()
    if path is None or any(os.environ.get(name) for name in _OBSTORE_VARIABLES):
        return {}
    with _translating_errors(path):
        info = json.loads(path.read_bytes())
        if info["type"] in _TYPES_THAT_OBSTORE_READS:
            return {"application_credentials": str(path)}
        credentials = _load_credentials(info)

    def fetch() -> Credential:
        with _translating_errors(path):
            credentials.refresh(_token_request)
        expiry = credentials.expiry  # in UTC, without a time zone
        return {"token": credentials.token, "expires_at": expiry.replace(tzinfo=UTC) if expiry else None}

    return {"credential_provider": RenewingProvider(fetch)}


def _default_credentials_file() -> Path | None:
    """The file that GOOGLE_APPLICATION_CREDENTIALS names, or else the one that `gcloud` wrote."""
    if named := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Path(named)
    folder = os.environ.get("CLOUDSDK_CONFIG") or Path.home() / ".config/gcloud"
    path = Path(folder, "application_default_credentials.json")
    return path if path.exists() else None


def _load_credentials(info: dict[str, Any]) -> Any:
    """Build credentials by their type. `google.auth.default` would also ask a server for the project's name."""
    from google.auth import aws, external_account_authorized_user, identity_pool, impersonated_credentials, pluggable

    if info["type"] == "impersonated_service_account":
        return impersonated_credentials.Credentials.from_impersonated_service_account_info(info, scopes=_SCOPES)
    if info["type"] == "external_account_authorized_user":
        return external_account_authorized_user.Credentials.from_info(info)
    if info["type"] != "external_account":
        raise ValueError(f"the type {info['type']!r} is not supported")
    source = info["credential_source"]
    if "environment_id" in source:
        return aws.Credentials.from_info(info, scopes=_SCOPES)
    if "executable" in source:
        return pluggable.Credentials.from_info(info, scopes=_SCOPES)
    return identity_pool.Credentials.from_info(info, scopes=_SCOPES)


def _token_request(*arguments: Any, **options: Any) -> Any:
    """google-auth's transport, except that it raises for a busy server. google-auth's own errors hide the status."""
    from google.auth.transport.requests import Request

    response = Request()(*arguments, **options)
    if response.status in (408, 429) or response.status >= 500:
        raise Unavailable(f"Google gives no token at the moment ({response.status}).")
    return response


@contextlib.contextmanager
def _translating_errors(path: Path) -> Iterator[None]:
    """Tell a token service that is down from credentials that are wrong."""
    from google.auth import exceptions

    try:
        yield
    except (exceptions.TransportError, exceptions.TimeoutError) as error:
        raise Unavailable(f"Google gives no token at the moment ({type(error).__name__}).") from None
    except KeyError as error:
        raise UserError(f"The Google credentials in {path} lack the field {error}.") from None
    except (exceptions.GoogleAuthError, OSError, TypeError, ValueError) as error:
        raise UserError(f"The Google credentials in {path} cannot be used: {error}.") from None
