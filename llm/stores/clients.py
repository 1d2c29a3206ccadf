"""From a URL and the environment to an obstore client. Data and checkpoints both come through here."""

import os
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from llm.errors import UserError

# Short, because callers decide how long an outage is waited for.
_RETRY: Any = {
    "max_retries": 3,
    "retry_timeout": timedelta(seconds=20),
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=2), "base": 2},
}


def connect(url: str) -> Any:
    scheme, _, rest = url.partition("://")
    bucket, _, prefix = rest.partition("/")
    builders: dict[str, Any] = {"s3": _s3, "gs": _gcs, "az": _azure}
    if scheme not in builders or not bucket:
        raise UserError(f"{url} is not a store. Give a folder, s3://bucket/..., gs://bucket/... or az://container/...")
    options = {"allow_http": True, "connect_timeout": timedelta(seconds=10), "timeout": timedelta(seconds=120)}
    return builders[scheme](bucket, prefix=prefix.strip("/") or None, retry_config=_RETRY, client_options=options)


def _first(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _s3(bucket: str, **settings: Any) -> S3Store:
    endpoint = _first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT", "S3_ENDPOINT_URL")
    if not _first("AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"):
        # obstore reads no profiles; boto3 knows those, single sign-on, and container and instance roles.
        import boto3
        from botocore.exceptions import BotoCoreError
        from obstore.auth.boto3 import Boto3CredentialProvider

        try:
            session = boto3.Session()
            if session.get_credentials() is None:
                raise UserError(
                    f"No credentials for s3://{bucket}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                    "or AWS_PROFILE; for a public bucket, AWS_SKIP_SIGNATURE=true."
                )
            endpoint = endpoint or session._session.get_scoped_config().get("endpoint_url")
        except BotoCoreError as error:
            raise UserError(f"The AWS settings cannot be used: {error}.") from None
        settings["credential_provider"] = Boto3CredentialProvider(session)
    if endpoint:
        settings["endpoint"] = endpoint
    return S3Store(bucket, **settings)


def _gcs(bucket: str, **settings: Any) -> GCSStore:
    return GCSStore(bucket, **settings)


def _azure(container: str, **settings: Any) -> AzureStore:
    names = {"AccountName": "account_name", "AccountKey": "account_key", "BlobEndpoint": "endpoint"}
    names["SharedAccessSignature"] = "sas_key"
    for pair in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"):
        name, _, value = pair.partition("=")
        if name in names:
            settings[names[name]] = value
    # The names that Azure's own command line uses.
    for setting, variable in (("account_name", "AZURE_STORAGE_ACCOUNT"), ("account_key", "AZURE_STORAGE_KEY")):
        if os.environ.get(variable):
            settings.setdefault(setting, os.environ[variable])
    return AzureStore(container, **settings)
