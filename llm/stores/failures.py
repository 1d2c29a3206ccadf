"""What a failed request to an object store means.

obstore chooses an exception's type by the HTTP status alone, which misleads: to it, NoSuchUpload is a missing file and
OperationAborted an existing one. So the status and the store's own error code are read from the exception's text.
"""

import errno
import re

from obstore import exceptions

from llm.errors import AccessDenied, Unavailable, UserError

# The error codes of S3, Google Cloud Storage and Azure, by meaning. Any other code is judged by its status.
_NO_BUCKET = {"NoSuchBucket", "ContainerNotFound"}
_WRONG_REGION = {"PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "RequestExpired"}
_BAD_CREDENTIALS = {
    "AuthenticationFailed",
    "AuthenticationRequired",
    "InvalidAccessKeyId",
    "InvalidAuthenticationInfo",
    "InvalidSecurity",
    "InvalidToken",
    "SignatureDoesNotMatch",
}
_TEMPORARY = {
    # The store is busy.
    "InternalError",
    "KMS.ThrottlingException",
    "ServiceUnavailable",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    # Another request for the same key is under way.
    "ConditionalRequestConflict",
    "OperationAborted",
    # The request was delayed or damaged on its way.
    "BadDigest",
    "IncompleteBody",
    "Md5Mismatch",
    "RequestTimeTooSkewed",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
    # The parts of an upload are gone, so it must start again.
    "InvalidBlockList",
    "InvalidPart",
    "NoSuchUpload",
}
_TEMPORARY_STATUSES = {408, 429, 499}  # and those from 500 up, except 501

_RESPONSE = re.compile(r"status code: (\d{3})([ \w]*)(.*)", re.DOTALL)
_CODE = re.compile(r"<Code>([\w.]+)</Code>|\(code: ([\w.]+)\)")  # the second is one key's error in a batch delete
_SAYS_EXPIRED = re.compile(r"(is|has) expired|Signed expiry time|not valid in the specified (time|key)", re.IGNORECASE)
_ABORT = re.compile(r"Error performing DELETE \S+[?&]uploadId=")
_TIMED_OUT = re.compile(r"timed ?out", re.IGNORECASE)
_NETWORK_CAUSE = re.compile(r"Connection ?refused|timed ?out|dns error|Invalid ?Certificate", re.IGNORECASE)


class Failure:
    """An exception from obstore, parsed. `status` is None if no response came, and `code` if it named none."""

    def __init__(self, error: Exception) -> None:
        self._error = error
        self._text = str(error)
        response = _RESPONSE.search(self._text)
        self.status = int(response[1]) if response else None
        self._status_text = response[1] + response[2] if response else ""
        self._body = response[3] if response else ""
        code = _CODE.search(self._text)
        self.code = code[1] or code[2] if code else None
        self._is_from_token_service = "token request" in self._text

    @property
    def timed_out(self) -> bool:
        return self.status is None and _TIMED_OUT.search(self._text) is not None

    @property
    def wrong_region(self) -> bool:
        return self.code in _WRONG_REGION or "redirect without LOCATION" in self._text

    @property
    def expired(self) -> bool:
        """Whether the store says that the credentials have expired. Azure says so only in words."""
        return self.code in _EXPIRED or (self.bad_credentials and _SAYS_EXPIRED.search(self._body) is not None)

    @property
    def bad_credentials(self) -> bool:
        """Whether the credentials were not accepted at all, as opposed to lacking a right."""
        if self._is_from_token_service:
            return self.status in (400, 401, 403)
        return self.code in _BAD_CREDENTIALS or self.status == 401

    @property
    def summary(self) -> str:
        """The informative part of obstore's long message. Never a URL's query, which may hold a signature."""
        if self.code or self.status:
            return self.code or self._status_text
        if cause := _NETWORK_CAUSE.search(self._text):
            return cause[0]
        first_line = self._text.partition("\n")[0]
        return re.sub(r"\?\S+", "", first_line.rpartition(" - ")[2])[:200]

    def as_error(self, url: str, key: str, credentials_have_worked: bool) -> Exception:
        """The exception that `Store` promises for this failure."""
        if self.code in _NO_BUCKET:  # it must not pass for a missing key, and so for an empty folder
            return UserError(f"The bucket of {url} does not exist. Create it, or correct the name.")
        if self.expired or (self.bad_credentials and credentials_have_worked):
            return Unavailable(f"The credentials for {url} have expired ({self.summary}), and no newer ones are found.")
        if self.bad_credentials:
            return UserError(f"{url} does not accept the credentials ({self.summary}). Check the credentials.")
        if self.wrong_region:
            return UserError(f"The bucket of {url} is in another region, and does not say which. Set AWS_REGION.")
        if self.status == 501 or self.code == "NotImplemented":
            return UserError(
                f"{url} does not implement a request that is needed ({self.summary}). "
                "Use a store that supports create-only writes (If-None-Match), ranged reads and multipart uploads."
            )
        if self._is_temporary():
            return Unavailable(f"{url} is not answering ({self.summary}).")
        if isinstance(self._error, FileNotFoundError | exceptions.NotFoundError):
            return FileNotFoundError(errno.ENOENT, "No such file", f"{url}/{key}")
        if self.status == 403 or self.code == "AccessDenied":
            return AccessDenied(f"{url} refused the request ({self.summary}). Check the credentials and their rights.")
        return UserError(f"{url} refused the request for {key or 'its listing'} ({self.summary}).")

    def _is_temporary(self) -> bool:
        if self.code in _TEMPORARY or self._is_from_token_service:
            return True
        if _ABORT.search(self._text):  # obstore reports the failed clean-up, in place of what failed the upload
            return True
        if self.status is None:
            return self.code is None and isinstance(self._error, exceptions.GenericError | exceptions.JoinError)
        if self.status == 409:
            return self.code is None
        return self.status in _TEMPORARY_STATUSES or self.status >= 500
