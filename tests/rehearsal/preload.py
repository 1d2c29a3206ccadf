"""On the stand-in, the tests' fork server imports this, so that every rank starts patched and with a warm compiler."""

import importlib
from unittest import mock

import torch

# Some imports count the GPUs, and torch 2.7 then refuses CUDA to every forked process.
with mock.patch.object(torch._C, "_cuda_getDeviceCount", return_value=8):
    for name in ("torch._inductor.compile_fx", "dalsegno.run", "tests.hooks", "tests.harness", "tests.rehearsal.run"):
        importlib.import_module(name)
    importlib.import_module("tests.rehearsal.values").install()
    torch._inductor.codecache.torch_key()  # a hash of torch's source
