"""Failures that a person can act on. Commands print their message alone and exit with their code."""

import errno

EXIT_FAILED = 1
EXIT_REFUSED = 2
EXIT_UNAVAILABLE = 69
EXIT_STOPPED = 75


class RunError(Exception):
    """The work cannot go on, and running the same command again is unlikely to help."""

    exit_code = EXIT_FAILED


class UserError(RunError):
    """A setting or an input is wrong. The message names the cause and the cure."""

    exit_code = EXIT_REFUSED


class Unavailable(RunError):
    """Something outside the job did not answer. The same command may work later."""

    exit_code = EXIT_UNAVAILABLE


class Corrupt(RunError):
    """Stored bytes are missing, or are not the ones that were written."""


def from_os_error(error: OSError) -> RunError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cure = "Nothing stored earlier is harmed. Free some space and run the same command again."
        return RunError(f"The disk is full: {error.filename or 'a file'} could not be written. {cure}")
    return RunError(f"{error.filename}: {error.strerror}." if error.filename else f"{error}.")


def check_version(what: str, found: object, newest: int) -> None:
    """Refuse a stored format that this release does not know."""
    if not isinstance(found, int) or not 1 <= found <= newest:
        raise UserError(f"{what} has format version {found}, and this release reads up to {newest}. Upgrade dalsegno.")
