"""S3's credentials, region and endpoint, from the environment and the AWS profile."""

import bisect
import contextlib
import os
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from llm.errors import Unavailable, UserError
from llm.stores.renewal import Credential, RenewingProvider

_DEFAULT_REGION = "us-east-1"
_METADATA_ATTEMPTS = 3  # botocore makes one, and takes a busy metadata service for a machine without a role
_LONGEST_LIFETIME = 7 * 24 * 3600  # seconds
_TEMPORARY_STS_CODES = {"IDPCommunicationError", "RequestLimitExceeded", "Throttling", "ThrottlingException"}


def s3_settings(bucket: str) -> dict[str, Any]:
    """The arguments of obstore's `S3Store`. Each comes from the environment, or else from the profile.

    obstore itself reads keys in the environment. Profiles, single sign-on and roles go through botocore.
    """
    region = _first_variable("AWS_REGION", "AWS_DEFAULT_REGION")
    endpoint = _first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL")
    is_public = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")
    needs_credentials = not is_public and not os.environ.get("AWS_ACCESS_KEY_ID")

    settings: dict[str, Any] = {}
    if needs_credentials or not region or not endpoint:
        import botocore.session
        from botocore.configprovider import ConfiguredEndpointProvider

        with _translating_errors():
            session = botocore.session.get_session()
            profile = session.get_scoped_config()
            region = region or profile.get("region")
            endpoint = endpoint or ConfiguredEndpointProvider(session.full_config, profile, "s3").provide()
        if needs_credentials:
            settings["credential_provider"] = _credential_provider(session, region, bucket)
    settings["region"] = region or _DEFAULT_REGION
    if endpoint:
        settings["endpoint"] = endpoint
    return settings


def find_region(bucket: str, settings: dict[str, Any]) -> str | None:
    """Ask S3 for a bucket's region. It sends `x-amz-bucket-region` even when it refuses the request."""
    import requests

    endpoint = settings.get("endpoint") or f"https://s3.{settings['region']}.amazonaws.com"
    try:
        response = requests.head(f"{endpoint.rstrip('/')}/{bucket}", allow_redirects=False, timeout=30)
    except requests.RequestException as error:
        raise Unavailable(f"s3://{bucket} does not say its region ({type(error).__name__}).") from None
    region = response.headers.get("x-amz-bucket-region")
    if region is None and _is_busy(response.status_code):
        raise Unavailable(f"s3://{bucket} does not say its region ({response.status_code}).")
    return region


def _first_variable(*names: str) -> str | None:
    """The value of the first of these environment variables that is set and not empty."""
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    return None


def _credential_provider(session: Any, region: str | None, bucket: str) -> RenewingProvider:
    with _translating_errors():
        if region:
            session.set_config_variable("region", region)  # for assuming a role; botocore does not read AWS_REGION
        attempts = session.get_config_variable("metadata_service_num_attempts")
        session.set_config_variable("metadata_service_num_attempts", max(attempts, _METADATA_ATTEMPTS))
        credentials = session.get_credentials()
    if credentials is None:
        raise UserError(
            f"No credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_PROFILE; for a public bucket, AWS_SKIP_SIGNATURE=true."
        )

    def fetch() -> Credential:
        with _translating_errors():
            keys = credentials.get_frozen_credentials()  # botocore renews them here, if they expire within 15 minutes
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": _expiry(credentials),
        }

    return RenewingProvider(fetch)


def _expiry(credentials: Any) -> datetime | None:
    """When botocore's credentials expire. It keeps that private, but says whether they do within so many seconds."""
    if not hasattr(credentials, "refresh_needed"):
        return None
    now = datetime.now(UTC)
    expires_within = bisect.bisect_left(range(_LONGEST_LIFETIME), True, key=credentials.refresh_needed)
    return now + timedelta(seconds=expires_within - 1)


def _is_busy(status: int) -> bool:
    return status == 429 or status >= 500


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    """Tell a source of credentials that is down from settings that are wrong."""
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        if code in _TEMPORARY_STS_CODES or _is_busy(status):
            raise Unavailable(f"AWS gives no credentials at the moment ({code}).") from None
        raise UserError(f"AWS gives no credentials: {_sentence(error)}") from None
    except (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.CredentialRetrievalError,  # a `credential_process` or a container's credential service failed
        RuntimeError,  # the renewed credentials have expired too
    ) as error:
        raise Unavailable(f"AWS gives no credentials at the moment: {_sentence(error)}") from None
    except (exceptions.BotoCoreError, OSError, ValueError) as error:
        raise UserError(f"The AWS settings cannot be used: {_sentence(error)}") from None


def _sentence(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".:") + "."
