"""Keep credentials out of whatever is shown or stored."""

import os
import re
from typing import Any, TypeVar
from urllib.parse import quote

T = TypeVar("T")
MASK = "REDACTED"  # a valid name too, so that a redacted config still loads
_SHORTEST = 8  # a shorter value would match ordinary words and numbers

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:(?:API|ACCESS|ACCOUNT|STORAGE|SECRET|PRIVATE|MASTER|SAS)_?KEY(?:_ID)?|SECRET|PASSWORD|PASSWD"
    r"|CONNECTION_STRING|(?<![EB]OS_)(?<!EO[TD]_)(?<!PAD_)(?<!UNK_)(?<!SEP_)(?<!MASK_)TOKEN)$",
    re.IGNORECASE,
)
_CONNECTION_SECRET = re.compile(r"\b(AccountKey|SharedAccessSignature)=([^;\s]+)")
# A password may hold a slash, as AWS's do; digits before a slash are a port.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d*/)[^\s@]*@)?[^\s/]*@|(?<=://)[^\s/:@]*:(?!\d*/)[^\s@]*@")
_QUERY = re.compile(r"\?[\w.-]+=[^\s'\"<>]*(?<![.,:;)])")
_SIGNED = re.compile(r"[?&][\w.-]*(?:sig|signature|token|key|keyid|credential|secret|password)=", re.IGNORECASE)


def redact(value: T) -> T:
    """Text, or a tree of plain values, with every credential replaced.

    Those are the values of environment variables and of keys that are named like secrets, a URL's user and
    password, and a query that holds a signature or a token.
    """
    return _redact(value, _secrets())


def _secrets() -> list[str]:
    """The longest first, since one may contain another."""
    found = {value.strip() for name, value in os.environ.copy().items() if _SECRET_NAME.search(name)}
    found |= {part for value in found for _, part in _CONNECTION_SECRET.findall(value)}
    found = {value for value in found if len(value) >= _SHORTEST}
    return sorted(found | {quote(value, safe="", errors="replace") for value in found}, key=len, reverse=True)


def _redact(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: MASK if isinstance(item, str) and _SECRET_NAME.search(str(key)) else _redact(item, secrets)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        items = [_redact(item, secrets) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, str):
        return value
    for secret in secrets:
        value = value.replace(secret, MASK)
    value = _USER_INFO.sub(f"{MASK}@", _CONNECTION_SECRET.sub(rf"\1={MASK}", value))
    return _QUERY.sub(lambda query: f"?{MASK}" if _SIGNED.search(query[0]) else query[0], value)
