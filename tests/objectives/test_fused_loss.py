import pytest
import torch
import torch.nn.functional as F

from llm.model.transformer import OutputLayer
from llm.objectives.fused_loss import fused_loss
from tests.model.nets import close


def inputs(scale=1.0, tokens=37, device="cpu"):
    torch.manual_seed(0)
    hidden, weight = (scale * torch.randn(tokens, 16)).to(device), (0.5 * torch.randn(64, 16)).to(device)
    targets = torch.randint(50, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    return hidden.requires_grad_(), weight.requires_grad_(), targets.to(device)


def plain(hidden, weight, targets, z_loss=0.0, cap=None):
    logits = hidden.double() @ weight[:50].double().T
    logits = cap * torch.tanh(logits / cap) if cap else logits
    penalty = z_loss * logits.logsumexp(dim=1)[targets != -100].square().sum()
    return (F.cross_entropy(logits, targets, reduction="sum") + penalty).float()


def with_gradients(loss, *tensors):
    return loss, *torch.autograd.grad(loss, tensors)


@pytest.mark.parametrize("chunk", [1, 8, None])
@pytest.mark.parametrize("z_loss", [0.0, 0.01])
@pytest.mark.parametrize("cap", [None, 4.0])
def test_it_matches_plain_cross_entropy(chunk, z_loss, cap):
    hidden, weight, targets = inputs()
    scores = fused_loss(OutputLayer(weight, 50, cap), hidden, targets, z_loss=z_loss, chunk=chunk)
    close(scores.nll.sum() / 37, plain(hidden, weight, targets, 0.0, cap) / 37)
    expected = with_gradients(plain(hidden, weight, targets, z_loss, cap) / 37, hidden, weight)
    close(with_gradients(scores.total / 37, hidden, weight), expected)


def test_a_target_whose_probability_underflows_keeps_a_finite_loss():
    hidden, weight, targets = inputs(scale=100)
    scores = fused_loss(OutputLayer(weight, 50, None), hidden, targets)
    assert scores.nll.max() > 200
    assert scores.total.item() == pytest.approx(plain(hidden, weight, targets).item(), rel=1e-6)


def test_a_wholly_masked_batch_gives_zeros():
    hidden, weight, targets = inputs()
    total = fused_loss(OutputLayer(weight, 50, None), hidden, torch.full_like(targets, -100), z_loss=0.1).total
    assert not any(tensor.any() for tensor in with_gradients(total, hidden, weight))


def test_it_takes_three_matrix_products_with_gradients_and_one_without():
    hidden, weight, targets = inputs()
    for gradients, products in ((True, 3), (False, 1)):
        with torch.set_grad_enabled(gradients), torch.profiler.profile() as profile:
            total = fused_loss(OutputLayer(weight, 50, None), hidden, targets, chunk=20).total
            if gradients:
                total.backward()
        assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 2 * products


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tiny_factor_does_not_underflow_the_weight_gradient(dtype, device):
    hidden, weight, targets = inputs(tokens=500, device=device)
    layer = OutputLayer(weight, 50, None, loss_kernel="compiled" if device == "cuda" else "eager")
    with torch.autocast(device, dtype):
        total = fused_loss(layer, hidden, targets, chunk=50).total
    ours = torch.autograd.grad(total * 1e-9, weight)[0]
    expected = torch.autograd.grad(plain(hidden, weight, targets) * 1e-9, weight)[0]
    assert ((ours - expected).double().norm() / expected.double().norm()) < 2 * torch.finfo(dtype).eps
