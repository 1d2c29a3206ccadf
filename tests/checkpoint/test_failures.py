"""Which failures are retried or reported as temporary."""

import time

import pytest
import torch.distributed as dist

from dalsegno.launch import rank
from llm.errors import EXIT_FAILED, EXIT_UNAVAILABLE, Unavailable, UserError
from llm.stores import retry


def test_retry_backs_off_until_its_timeout(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(time, "monotonic", lambda: sum(pauses))

    def fail(error):
        raise error

    with pytest.raises(Unavailable, match=r"Down\. Gave up after 35 s"):
        retry(lambda: fail(Unavailable("Down.")), 35)
    with pytest.raises(UserError):
        retry(lambda: fail(UserError("Denied.")), 35)
    assert pauses == [0.5, 1.5, 3.5, 7.5, 10, 10, 2]


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (dist.DistNetworkError("any text"), EXIT_UNAVAILABLE),
        (dist.DistStoreError("any text"), EXIT_UNAVAILABLE),
        (dist.DistBackendError("any text"), EXIT_UNAVAILABLE),
        (RuntimeError("Connection closed by peer"), EXIT_UNAVAILABLE),
        (RuntimeError("shapes do not match"), EXIT_FAILED),
        (ValueError("Connection closed by peer"), EXIT_FAILED),
    ],
)
def test_a_lost_peer_is_told_from_a_bug(error, code, capsys):
    assert rank._report_unexpected(error) == code
    assert str(error) in capsys.readouterr().err
