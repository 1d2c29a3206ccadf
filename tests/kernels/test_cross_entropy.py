"""The Triton loss kernel: its numbers in Triton's interpreter and on a GPU, and its compilation for an H100."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from llm.model.transformer import OutputLayer
from llm.objectives.fused_loss import IGNORE_INDEX, fused_loss
from tests.model.nets import close

triton = pytest.importorskip("triton")
VOCAB_SIZE = 50
PADDED_SIZE = 56


def inputs(device):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(11, 16, generator=generator)
    weight = 0.5 * torch.randn(PADDED_SIZE, 16, generator=generator)
    targets = torch.randint(VOCAB_SIZE, (11,), generator=generator)
    targets[[2, 7]] = IGNORE_INDEX
    return hidden.to(device).requires_grad_(), weight.to(device).requires_grad_(), targets.to(device)


def with_gradients(loss, *tensors):
    return loss, *torch.autograd.grad(loss, tensors)


def check_cross_entropy(device, cap, z_loss):
    hidden, weight, targets = inputs(device)
    layer = OutputLayer(weight, VOCAB_SIZE, cap, loss_kernel="triton")
    logits = layer.logits(hidden)
    nll = F.cross_entropy(logits, targets, reduction="none")
    plain = nll.sum() + z_loss * logits.logsumexp(dim=1)[targets != IGNORE_INDEX].square().sum()
    scores = fused_loss(layer, hidden, targets, z_loss=z_loss, chunk=8)
    close(with_gradients(scores.total / 11, hidden, weight), with_gradients(plain / 11, hidden, weight))
    with torch.no_grad():
        close(fused_loss(layer, hidden, targets).nll, nll)


def check_generalized_kl(device):
    hidden, weight, targets = inputs(device)
    targets = targets.clamp(min=0)
    current = torch.where(torch.arange(11, device=device) % 2 == 0, targets, targets.roll(1))
    weights = torch.linspace(0.5, 3, 11, device=device)
    layer = OutputLayer(weight, VOCAB_SIZE, None, loss_kernel="triton")
    probabilities = layer.logits(hidden).softmax(dim=1)
    of_target, of_current = (probabilities.gather(1, ids[:, None])[:, 0] for ids in (targets, current))
    plain = (weights * torch.where(current == targets, 1 - of_target, -of_target.log() - of_current)).mean()
    ours = fused_loss(layer, hidden, targets, current=current, weights=weights).total / 11
    close(with_gradients(ours, hidden, weight), with_gradients(plain, hidden, weight))


def check_numbers(device):
    with mock.patch("llm.kernels.cross_entropy._MAX_BLOCK", 16):  # so that a row of logits takes several blocks
        check_cross_entropy(device, cap=None, z_loss=0.0)
        check_cross_entropy(device, cap=4.0, z_loss=0.01)
        check_generalized_kl(device)


def test_its_numbers_are_right_in_the_interpreter():
    """In a process of its own, since the interpreter patches Triton for good."""
    program = f"from {__name__} import check_numbers; check_numbers('cpu')"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=Path(__file__).parents[2], check=True)


@pytest.mark.gpu
def test_its_numbers_are_right_on_a_gpu():
    check_numbers("cuda")


@pytest.mark.parametrize(
    ("dtype", "cap", "ids", "gradients"), [("bf16", 0.0, 1, True), ("fp16", 30.0, 2, True), ("fp32", 0.0, 1, False)]
)
def test_it_compiles_for_an_h100(dtype, cap, ids, gradients):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from llm.kernels.cross_entropy import cross_entropy_kernel

    pointers = {"logits_pointer": f"*{dtype}", "ids_pointer": "*i64", "loss_pointer": "*fp32", "z_pointer": "*fp32"}
    constants = {
        "VOCAB_SIZE": 50_257,
        "PADDED_SIZE": 50_304,
        "SOFT_CAP": cap,
        "Z_LOSS": 1e-4,
        "IDS_PER_TOKEN": ids,
        "GRADIENTS": gradients,
        "BLOCK": 16_384,
    }
    source = ASTSource(cross_entropy_kernel, pointers | dict.fromkeys(constants, "constexpr"), constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 16})
    assert ".target sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"]
