"""Which failures are retried or reported as temporary."""

import pytest
import torch.distributed as dist

from dalsegno.launch import rank
from llm.errors import EXIT_FAILED, EXIT_UNAVAILABLE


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
