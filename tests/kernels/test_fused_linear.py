import pytest
import torch
import torch.nn.functional as F

from llm.kernels.fused_linear import fused_linear
from tests.model.nets import build, close, tokens

WIDTHS = (12, 4, 4)


def inputs(bias):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 5, 8, generator=generator, requires_grad=True)
    weights = [torch.randn(width, 8, generator=generator, requires_grad=True) for width in WIDTHS]
    biases = [torch.randn(width, generator=generator, requires_grad=True) for width in WIDTHS if bias]
    return x, weights, biases


def with_gradients(outputs, tensors):
    return [*outputs, *torch.autograd.grad(sum(output.sin().sum() for output in outputs), tensors)]


@pytest.mark.parametrize("bias", [False, True])
def test_it_equals_separate_layers_in_outputs_and_gradients(bias):
    x, weights, biases = inputs(bias)
    separate = [F.linear(x, weight, biases[i] if bias else None) for i, weight in enumerate(weights)]
    tensors = [x, *weights, *biases]
    close(with_gradients(fused_linear(x, weights, biases), tensors), with_gradients(separate, tensors))


def test_under_autocast_it_computes_in_16_bits_and_gradients_stay_float32():
    x, weights, _ = inputs(bias=False)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = fused_linear(x, weights)
        separate = [F.linear(x, weight) for weight in weights]
    torch.testing.assert_close(list(outputs), separate)
    torch.testing.assert_close(with_gradients(outputs, weights), with_gradients(separate, weights))


@pytest.mark.parametrize("compile", [False, True])
def test_the_concatenated_weights_are_not_kept_for_the_backward_pass(compile):
    x, weights, _ = inputs(bias=False)
    function = torch.compile(fused_linear, backend="aot_eager_decomp_partition") if compile else fused_linear
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(x, weights)
    assert {tensor.data_ptr() for tensor in saved} == {tensor.data_ptr() for tensor in [x, *weights]}


def test_a_block_takes_four_matmuls_and_keeps_its_parameter_names():
    net = build(n_layers=1)
    with torch.profiler.profile() as profile:
        net(tokens(), readout=lambda layer, hidden: hidden)
    # One for q, k and v, one for gate and up, and the two output projections.
    assert sum(event.name == "aten::mm" for event in profile.events()) == 4
    matrices = {name for name, parameter in net.blocks[0].named_parameters() if parameter.ndim == 2}
    layers = ["mixer.q", "mixer.k", "mixer.v", "mixer.out", "ffn.gate", "ffn.up", "ffn.down"]
    assert matrices == {f"{layer}.weight" for layer in layers}
