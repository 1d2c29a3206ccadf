"""Check the device, the collectives between ranks, and the compiler."""

import random
import warnings

import torch
import torch.distributed as dist
from torch import Tensor

from dalsegno.config.run import RunConfig
from dalsegno.doctor.check import Failure, Skipped
from dalsegno.planning.gpu_count import visible_gpus
from dalsegno.planning.machine import Machine, configure_machine
from llm.compat.torch import import_compiler
from llm.config.parallel import ParallelConfig
from llm.kernels.race import agrees
from llm.parallel.mesh import init_distributed

import_compiler()  # now, so that it takes none of the time that the ranks have to meet

_MESSAGE_ELEMENTS = 2**20  # large enough that NCCL uses the protocols that gradients will


def check_device(config: RunConfig) -> str:
    """Torch sees this rank's GPU, has kernels for it, and gets a matmul right in the run's precision."""
    if config.device != "cpu":
        _check_driver()
    machine = _set_up_uncompiled(config)
    # Sums of this many zeros and ones are exact in every precision.
    matrix = torch.randint(2, (256, 256), generator=torch.Generator().manual_seed(0))
    on_device = matrix.to(machine.device, machine.dtype)
    if not torch.equal((on_device @ on_device).cpu().long(), matrix @ matrix):
        raise Failure(f"A matmul on {machine.device} gave a wrong result.", "Take another machine.")
    if machine.device.type == "cpu":
        return f"CPU, {machine.precision}"
    major, minor = torch.cuda.get_device_capability(machine.device)
    name = torch.cuda.get_device_name(machine.device)
    return f"{name}, {machine.memory / 1e9:.0f} GB, compute capability {major}.{minor}, {machine.precision}"


def _check_driver() -> None:
    """With `device: auto`, a run would use the CPU of a machine whose GPUs torch cannot see."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        available = torch.cuda.is_available()
    if available or not visible_gpus():
        return
    cause = f"This machine has a GPU, and torch {torch.__version__} cannot use it."
    if caught:
        cause += f" {str(caught[0].message).splitlines()[0]}"
    if torch.version.cuda is None:
        raise Failure(cause, "Install a build of torch with CUDA, or set device=cpu.")
    cure = f"Install an NVIDIA driver for CUDA {torch.version.cuda}, or a torch built for the driver's CUDA."
    raise Failure(cause, f"{cure} Check CUDA_VISIBLE_DEVICES too, or set device=cpu.")


def check_ranks(config: RunConfig) -> str:
    """The ranks meet as a run's do, and an all-reduce and an all-gather give the right values."""
    device = _set_up_uncompiled(config).device
    ranks = init_distributed(ParallelConfig(), device).ranks
    versions = sorted(set(ranks.all_gather(str(torch.__version__))))
    if len(versions) > 1:
        raise Failure(f"The ranks have torch {' and '.join(versions)}.", "Install the same release on every node.")

    values = torch.full((_MESSAGE_ELEMENTS,), ranks.rank + 1, device=device)
    gathered = [values.new_zeros(1024) for _ in range(ranks.world_size)]
    dist.all_gather(gathered, values[:1024])
    dist.all_reduce(values)
    expected = torch.arange(1, ranks.world_size + 1, device=device)
    gather_is_right = bool((torch.stack(gathered) == expected[:, None]).all())
    reduce_is_right = bool((values == expected.sum()).all())
    backend = dist.get_backend()
    if not all(ranks.all_gather(gather_is_right and reduce_is_right)):
        raise Failure(
            f"A collective over {backend} gave wrong values.",
            "Try NCCL_P2P_DISABLE=1, and then NCCL_IB_DISABLE=1. If either helps, have that link repaired.",
        )
    return f"All-reduce and all-gather work over {backend}, with a world size of {ranks.world_size}"


def check_compile(config: RunConfig) -> str:
    """`torch.compile` builds a forward and a backward kernel, and they agree with eager mode."""
    machine = configure_machine(config)
    if not machine.compile:
        if config.compile == "auto" and machine.device.type == "cuda" and not config.deterministic:
            raise Failure(
                "There is no C compiler or no Triton, so the run would not be compiled, and would be slow.",
                "Install gcc and Triton, or set compile=false.",
            )
        raise Skipped("The run is not compiled.")
    scale = random.SystemRandom().uniform(1, 2)  # a new constant, so that no cached kernel hides a broken compiler

    def function(x: Tensor) -> Tensor:
        return (x * scale).sin()

    x = torch.linspace(-1, 1, 1024, device=machine.device, requires_grad=True)
    results = []
    for variant in (torch.compile(function, fullgraph=True, dynamic=False), function):
        y = variant(x)
        results.append([y.detach(), *torch.autograd.grad(y.sum(), x)])
    if not agrees(*results):
        raise Failure("Compiled code disagrees with eager mode.", "Set compile=false, or install another torch.")
    return "A forward and a backward pass compile, and agree with eager mode"


def _set_up_uncompiled(config: RunConfig) -> Machine:
    """Configure the machine without compilation, for the checks that should not fail for want of a compiler."""
    return configure_machine(config.model_copy(update={"compile": False}))
