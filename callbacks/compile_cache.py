"""Keep compiled kernels somewhere that outlives the machine."""

import logging
import os
import platform
import re
import stat

import torch
from composer import Callback, Logger, State

from llm.errors import RunError
from llm.stores import Store

log = logging.getLogger("dalsegno")


class CompileCache(Callback):
    """torch checks each entry against the graph and the machine, so a stale one costs only its download."""

    def __init__(self, store: Store, name: str, device: torch.device, reads: bool, writes: bool) -> None:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
        self.key = re.sub(r"[^\w.+-]", "-", f"{name}-torch-{torch.__version__}-{hardware}.bin")
        self.store, self._writes = store, writes
        if reads:
            self._read()

    def _read(self) -> None:
        try:
            if torch.compiler.load_cache_artifacts(self._read_if_own()) is None:
                raise RunError("torch cannot read it")
            log.info(f"Loaded compiled kernels from {self.store.url}/{self.key}.")
        except FileNotFoundError:
            log.info(f"There are no compiled kernels in {self.store.url} yet.")
        except Exception as error:  # whatever is wrong with it, compiling again is the cure
            log.warning(f"The compiled kernels in {self.store.url} are not used: {error}")

    def _read_if_own(self) -> bytes:
        """The cache is pickles and machine code, so a local file that another user could have written is refused.

        An object store does not say who wrote a file. Its access rules must keep others out.
        """
        with self.store.open(self.key) as file:
            if self.store.local_path() is not None:
                status = os.fstat(file.fileno())
                if status.st_uid not in (0, os.geteuid()) or status.st_mode & stat.S_IWOTH:
                    cure = "Set compile_cache to a folder whose files only you can write."
                    raise RunError(f"they are code, and another user could have written them. {cure}")
            return file.read()

    def batch_end(self, state: State, logger: Logger) -> None:
        writes, self._writes = self._writes, False
        if writes and (artifacts := torch.compiler.save_cache_artifacts()):
            try:
                self.store.write(self.key, artifacts[0])
            except (RunError, OSError) as error:
                log.warning(f"The compiled kernels are not stored: {error}")
