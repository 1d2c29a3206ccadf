"""Building obstore clients. Data and checkpoints both use these, so one set of credentials serves both."""

import os
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from llm.errors import UserError

# obstore's own retries are brief, because callers decide how long to wait out an outage.
_RETRY_CONFIG: Any = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
}
_CLIENT_OPTIONS = {"allow_http": True, "connect_timeout": timedelta(seconds=10), "timeout": timedelta(seconds=120)}
# obstore's settings for the fields of a connection string, and for the variables of Azure's own command line.
_AZURE_FIELDS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "BlobEndpoint": "endpoint",
    "SharedAccessSignature": "sas_key",
}
_AZURE_VARIABLES = {"AZURE_STORAGE_ACCOUNT": "account_name", "AZURE_STORAGE_KEY": "account_key"}


def connect(url: str) -> Any:
    """The obstore client for a URL, with credentials from the environment."""
    scheme, _, path = url.partition("://")
    bucket, _, prefix = path.partition("/")
    builders: dict[str, Any] = {"s3": _s3_client, "gs": GCSStore, "az": _azure_client}
    if scheme not in builders or not bucket:
        raise UserError(f"{url} is not a store. Give a folder, s3://bucket/..., gs://bucket/... or az://container/...")
    build = builders[scheme]
    return build(bucket, prefix=prefix.strip("/") or None, retry_config=_RETRY_CONFIG, client_options=_CLIENT_OPTIONS)


def _first_variable(*names: str) -> str | None:
    """The value of the first of these environment variables that is set and not empty."""
    for name in names:
        if os.environ.get(name):
            return os.environ[name]
    return None


def _s3_client(bucket: str, **settings: Any) -> S3Store:
    if not _first_variable("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"):
        settings |= _settings_from_boto3(bucket)
    endpoint = _first_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL")
    if endpoint:
        settings["endpoint"] = endpoint
    return S3Store(bucket, **settings)


def _settings_from_boto3(bucket: str) -> dict[str, Any]:
    """Credentials and endpoint from where obstore does not look: profiles, single sign-on, and IAM roles."""
    import boto3
    import botocore.session
    from botocore.exceptions import BotoCoreError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        core_session = botocore.session.get_session()
        session = boto3.Session(botocore_session=core_session)
        if session.get_credentials() is None:
            raise UserError(
                f"No credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE; for a public bucket, AWS_SKIP_SIGNATURE=true."
            )
        endpoint = core_session.get_scoped_config().get("endpoint_url")
    except BotoCoreError as error:
        raise UserError(f"The AWS settings cannot be used: {error}.") from None
    settings: dict[str, Any] = {"credential_provider": Boto3CredentialProvider(session)}
    if endpoint:
        settings["endpoint"] = endpoint
    return settings


def _azure_client(container: str, **settings: Any) -> AzureStore:
    for pair in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        field, _, value = pair.partition("=")
        if field in _AZURE_FIELDS:
            settings[_AZURE_FIELDS[field]] = value
    for variable, setting in _AZURE_VARIABLES.items():
        if os.environ.get(variable):
            settings.setdefault(setting, os.environ[variable])
    return AzureStore(container, **settings)
