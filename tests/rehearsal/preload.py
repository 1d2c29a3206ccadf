"""On the stand-in, the tests' fork server imports this, so that every rank starts patched and with a warm compiler."""

import importlib
from unittest import mock

import torch

MODULES = (
    "torch._inductor.compile_fx",
    "dalsegno.training.loop",
    "tests.hooks",
    "tests.harness",
    "tests.rehearsal.run",
)

# Some imports count the GPUs, and torch 2.7 then refuses CUDA to every forked process.
with mock.patch.object(torch._C, "_cuda_getDeviceCount", return_value=8):
    try:
        for name in MODULES:
            importlib.import_module(name)
        importlib.import_module("tests.rehearsal.values").install()
    except ImportError as error:
        # The fork server would ignore it, and unpatched ranks never leave their first validation.
        raise RuntimeError(error) from error
    torch._inductor.codecache.torch_key()  # a hash of torch's source
