"""Keep torch.compile's cache in a folder or object store that outlives the machine."""

import logging
import os
import platform
import re
import stat
from collections.abc import Sequence

import torch
from composer import Callback, Logger, State

from llm.errors import RunError
from llm.stores import Store, store_timeout

log = logging.getLogger("dalsegno")
STORE_WAIT = 10.0  # seconds; the cache only saves time, so an outage of its store is not waited out


class CompileCache(Callback):
    """Loads the cache when it is constructed, if `reads`, and stores it after the first step, if `writes`.

    It is stored again after the first step of each stage, which starts at one of `boundaries` and may compile anew.
    torch checks each entry against the graph and the machine, so a stale cache costs only its download.
    """

    state_key = "CompileCache"

    def __init__(
        self, store: Store, name: str, device: torch.device, reads: bool, writes: bool, boundaries: Sequence[int] = ()
    ) -> None:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        self.key = re.sub(r"[^\w.+-]", "-", f"{name}-torch-{torch.__version__}-{hardware}.bin")
        self.store = store
        self._write_is_pending = writes
        self._rewrite_steps = [boundary + 1 for boundary in boundaries] if writes else []
        if reads:
            self._load()

    @store_timeout(STORE_WAIT)
    def _load(self) -> None:
        try:
            cache_info = torch.compiler.load_cache_artifacts(self._read_if_trusted())
            if cache_info is None:
                raise RunError("torch cannot read it")
            log.info(f"Loaded compiled kernels from {self.store.url}/{self.key}.")
        except FileNotFoundError:
            log.info(f"There are no compiled kernels in {self.store.url} yet.")
        except Exception as error:  # whatever is wrong with the file, compiling again is the cure
            log.warning(f"The compiled kernels in {self.store.url} are not used: {error}")

    def _read_if_trusted(self) -> bytes:
        """Return the cache's bytes, but refuse a local file that another user could have written.

        The cache holds pickles and machine code. An object store does not say who wrote a file, so there its access
        rules must keep others out.
        """
        with self.store.open(self.key) as file:
            if self.store.local_path() is not None:
                file_stat = os.fstat(file.fileno())
                has_trusted_owner = file_stat.st_uid in (0, os.geteuid())
                is_world_writable = file_stat.st_mode & stat.S_IWOTH
                if not has_trusted_owner or is_world_writable:
                    raise RunError(
                        "they are code, and another user could have written them. "
                        "Set compile_cache to a folder whose files only you can write."
                    )
            return file.read()

    def batch_end(self, state: State, logger: Logger) -> None:
        if self._rewrite_steps and int(state.timestamp.batch) in self._rewrite_steps:
            self._write_is_pending = True
        if not self._write_is_pending:
            return
        self._write_is_pending = False
        artifacts = torch.compiler.save_cache_artifacts()
        if not artifacts:
            return
        cache_bytes, _ = artifacts
        try:
            with store_timeout(STORE_WAIT):
                self.store.write(self.key, cache_bytes)
        except (RunError, OSError) as error:
            log.warning(f"The compiled kernels are not stored: {error}")
