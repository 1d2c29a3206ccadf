"""Keep credentials out of whatever is shown or stored."""

import os
import re
from typing import Any, TypeVar
from urllib.parse import quote

T = TypeVar("T")
MASK = "REDACTED"  # a valid name too, so that a redacted config still loads
_MIN_SECRET_LENGTH = 8  # a shorter value would match ordinary words and numbers

# The name of a variable or config key that holds a secret. A tokenizer's `eos_token` and the like do not.
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:API|ACCESS|ACCOUNT|STORAGE|SECRET|PRIVATE|MASTER|SAS)_?KEY(?:_ID)?|SECRET|PASSWORD|PASSWD"
    r"|CONNECTION_STRING|(?<![EB]OS_)(?<!EO[TD]_)(?<!PAD_)(?<!UNK_)(?<!SEP_)(?<!MASK_)TOKEN)$",
    re.IGNORECASE,
)
# The secret fields of an Azure connection string.
_CONNECTION_SECRET = re.compile(r"\b(AccountKey|SharedAccessSignature)=([^;\s]+)")
# The `user:password@` of a URL. A password may hold a slash, as AWS's do; digits before a slash are a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d*/)[^\s@]*@)?[^\s/]*@|(?<=://)[^\s/:@]*:(?!\d*/)[^\s@]*@")
# A URL's query, without the punctuation of a sentence around it.
_QUERY = re.compile(r"\?[\w.-]+=[^\s'\"<>]*(?<![.,:;)])")
_SECRET_IN_QUERY = re.compile(
    r"[?&][\w.-]*(?:sig|signature|token|key|keyid|credential|secret|password)=", re.IGNORECASE
)


def redact(value: T) -> T:
    """A copy of a string, or of nested dicts and lists, with every credential replaced by `MASK`.

    Credentials are the values of environment variables and of keys that are named like secrets, a URL's user and
    password, and a query that holds a signature or a token.
    """
    return _redact(value, _environment_secrets())


def _environment_secrets() -> list[str]:
    """The secrets in environment variables, plain and URL-encoded. The longest come first, as one may hold another."""
    candidates = set()
    for name, value in os.environ.copy().items():  # a copy, since another thread may set a variable
        if _SECRET_NAME.search(name):
            candidates.add(value.strip())
            candidates.update(secret for _, secret in _CONNECTION_SECRET.findall(value))
    secrets = {value for value in candidates if len(value) >= _MIN_SECRET_LENGTH}
    url_encoded = {quote(secret, safe="", errors="replace") for secret in secrets}
    return sorted(secrets | url_encoded, key=len, reverse=True)


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        redacted = {}
        for key, item in value.items():
            is_secret = isinstance(item, str) and _SECRET_NAME.search(str(key))
            redacted[key] = MASK if is_secret else _redact(item, secrets)
        return redacted
    if isinstance(value, list):
        return [_redact(item, secrets) for item in value]
    if isinstance(value, tuple):
        return tuple(_redact(item, secrets) for item in value)
    if isinstance(value, str):
        return _redact_text(value, secrets)
    return value


def _redact_text(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    text = _CONNECTION_SECRET.sub(rf"\1={MASK}", text)
    text = _USER_INFO.sub(f"{MASK}@", text)
    return _QUERY.sub(_redact_query, text)


def _redact_query(match: re.Match[str]) -> str:
    query = match[0]
    return f"?{MASK}" if _SECRET_IN_QUERY.search(query) else query
