"""On the stand-in, the tests' fork server imports this, so that every rank starts patched and with a warm compiler."""

import torch._inductor.codecache
import torch._inductor.compile_fx
import torch.distributed.fsdp

import tests.rehearsal.run  # noqa: F401
from tests.rehearsal import values

values.install()
torch._inductor.codecache.torch_key()  # a hash of torch's source
