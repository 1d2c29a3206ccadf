"""Variable-length flash attention. On a CPU, a plain version that follows torch's documentation stands in for it."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from llm.kernels import attention as kernels
from llm.kernels.choice import Kernels
from llm.model.mixers import masks
from llm.model.transformer import HeadSpec
from tests.model.nets import build, close, open_gates, tokens

DOCUMENTS = torch.tensor([[0] * 5 + [1] * 12 + [2] * 7, [0] * 24, [3] + [4] * 23])
FLASH = Kernels({"attention": "flash", "window": "flash"})
CASES = {
    "documents": ({"n_kv_heads": 2}, HeadSpec(), {"documents": DOCUMENTS, "max_documents": 3}),
    "loose bound": ({}, HeadSpec(), {"documents": DOCUMENTS, "max_documents": 9}),
    "window": ({"mixers": ["window"], "window_size": 5}, HeadSpec(), {}),
    "window and documents": (
        {"mixers": ["window", "attention"], "window_size": 5},
        HeadSpec(),
        {"documents": DOCUMENTS, "max_documents": 3},
    ),
    "both directions with padding": (
        {"mixers": ["window", "attention"], "window_size": 5},
        HeadSpec(cond_dim=8),
        {"documents": DOCUMENTS, "max_documents": 3, "lengths": torch.tensor([10, 24, 17]), "time": torch.ones(3) / 2},
    ),
}
cases = pytest.mark.parametrize(("settings", "head_spec", "inputs"), CASES.values(), ids=CASES.keys())


def plain_varlen(q, k, v, query_boundaries, key_boundaries, max_queries, max_keys, *, window_size, enable_gqa=False):
    assert query_boundaries.dtype == torch.int32 and torch.equal(query_boundaries, key_boundaries)
    assert query_boundaries[0] == 0 and query_boundaries[-1] == len(q)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    before, after = (limit if limit >= 0 else len(q) for limit in window_size)
    outputs = []
    for start, end in itertools.pairwise(query_boundaries.tolist()):
        assert 0 <= end - start <= min(max_queries, max_keys)
        back = torch.arange(end - start)[:, None] - torch.arange(end - start)
        scores = torch.einsum("qhd,khd->hqk", q[start:end], k[start:end]) / q.shape[-1] ** 0.5
        weights = scores.masked_fill((back > before) | (-back > after), -torch.inf).softmax(dim=-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, v[start:end]))
    return torch.cat(outputs)


def real_logits_and_gradients(net, inputs):
    on_device = {key: value.to(net.device) if torch.is_tensor(value) else value for key, value in inputs.items()}
    logits = net(tokens().to(net.device), **on_device)
    if "lengths" in inputs:
        logits = logits.cpu()[torch.arange(24) < inputs["lengths"][:, None]]
    gradients = torch.autograd.grad(logits.sin().mean(), list(net.parameters()))
    return [tensor.cpu() for tensor in (logits, *gradients)]


@cases
def test_it_is_given_the_same_mask_as_dense_attention(settings, head_spec, inputs, monkeypatch):
    net = open_gates(build(head_spec=head_spec, **settings))
    expected = real_logits_and_gradients(net, inputs)
    calls = []

    def recorded(*arguments, **options):
        calls.append(1)
        return plain_varlen(*arguments, **options)

    monkeypatch.setattr(masks, "has_varlen", lambda device: True)
    monkeypatch.setattr(kernels, "varlen_attn", recorded, raising=False)
    net.kernels = FLASH
    close(real_logits_and_gradients(net, inputs), expected)
    assert len(calls) == len(net.blocks)


@pytest.mark.gpu
@cases
def test_on_a_gpu_it_follows_the_cpu(settings, head_spec, inputs):
    if not kernels.has_varlen(torch.device("cuda")):
        pytest.skip("this torch has no variable-length flash attention")
    net = open_gates(build(head_spec=head_spec, head_dim=16, **settings))
    expected = real_logits_and_gradients(net, inputs)
    net.to("cuda").kernels = FLASH
    with torch.autocast("cuda", torch.float16):
        actual = real_logits_and_gradients(net, inputs)
    for ours, plain in zip(actual, expected, strict=True):
        assert (ours - plain).norm() <= 0.02 * plain.norm()


def test_boundaries_end_with_empty_spans_up_to_the_bound():
    boundaries = masks.span_boundaries(tokens(), masks.MaskSpec(documents=DOCUMENTS, max_documents=3), span_limit=9)
    assert boundaries.tolist() == [0, 5, 17, 24, 48, 49, 72, 72, 72, 72]


def test_another_number_of_documents_compiles_nothing_again():
    counter = CompileCounter()
    function = torch.compile(lambda boundaries: boundaries.diff(), backend=counter, dynamic=False)
    for bound in (3, 4, 7):
        function(masks.span_boundaries(tokens(), masks.MaskSpec(documents=DOCUMENTS, max_documents=bound), 99))
    assert counter.frame_count == 1


@pytest.mark.parametrize(("max_documents", "uses_varlen"), [(30, True), (2000, False)])
def test_spans_that_would_take_gigabytes_go_to_another_kernel(monkeypatch, max_documents, uses_varlen):
    """Where the end-of-text id is 0, each token of padding is a document. 8 x 2,000 spans would take 17 GB in `1b`."""
    monkeypatch.setattr(masks, "has_varlen", lambda device: True)
    config = build().config.model_copy(update={"n_heads": 16, "head_dim": 128})
    ids = torch.zeros(8, 24, dtype=torch.long)
    spec = masks.MaskSpec(documents=ids, max_documents=max_documents)
    mask = masks.build_mask(config, ids, 0, spec, "flash", training=True)
    assert (mask.boundaries is not None) == uses_varlen
    assert (mask.dense is None) == uses_varlen
