"""The patch to Streaming. It is written against the exact version that `pyproject.toml` pins."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock


@contextlib.contextmanager
def streaming_state_in(folder: Path) -> Iterator[None]:
    """Within this context, a new StreamingDataset keeps its node-wide state in memory-mapped files in `folder`.

    Streaming's own shared memory has machine-wide names. Its segments outlive a killed job and then refuse the
    relaunch, creating one races with opening it, and the library's cure also removes other jobs' segments.
    """

    class MappedFile:
        """Takes the place of Streaming's SharedMemory."""

        def __init__(self, name: str, size: int) -> None:
            descriptor = os.open(folder / name, os.O_CREAT | os.O_RDWR)
            try:
                os.ftruncate(descriptor, size)
                self.buf = mmap.mmap(descriptor, size)
            finally:
                os.close(descriptor)

    with (
        mock.patch("streaming.base.shared.array.SharedMemory", MappedFile),
        mock.patch("streaming.base.dataset.get_shm_prefix", return_value=(0, None)),
        mock.patch("streaming.base.dataset.gettempdir", return_value=str(folder)),
    ):
        yield
