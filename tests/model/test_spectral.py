import itertools

import pytest
import torch

from llm.model.context import Cache, Context
from llm.model.mixers.convolution import convolve
from llm.model.mixers.filters import top_eigenpairs
from llm.model.transformer import HeadSpec
from tests.model.nets import build, close, open_gates, tokens

FORMS = [
    {"form": form, "use_hankel_l": other, "num_filters": 4}
    for form, other in itertools.product(("tensordot", "original", "full"), (False, True))
]
forms = pytest.mark.parametrize("form", FORMS, ids=str)


@pytest.mark.parametrize("length", [256, 32_768])
@pytest.mark.parametrize(
    ("other", "expected"), [(False, [0.002806, 0.022452, 0.360393]), (True, [0.043381, 0.176195, 1.092561])]
)
def test_the_published_eigenvalues(length, other, expected):
    values, vectors = top_eigenpairs(length, 24, other)
    assert values[-3:].tolist() == pytest.approx(expected, abs=1e-6)
    assert values.min() >= 0
    close(vectors.T @ vectors, torch.eye(24).double(), 1e-12)


@pytest.mark.parametrize("other", [False, True])
@pytest.mark.parametrize("length", [24, 600])
def test_the_filters_are_those_of_a_dense_decomposition(length, other):
    s = torch.arange(1.0, length + 1).double()[:, None] + torch.arange(1.0, length + 1)
    dense = torch.linalg.eigh(8 * (1 + (-1) ** s) / ((s - 1) * (s + 1) * (s + 3)) if other else 2 / (s**3 - s))
    values, vectors = top_eigenpairs(length, 24, other)
    close(values, dense.eigenvalues[-24:], 1e-14)
    sure = values > 1e-11
    close((vectors * dense.eigenvectors[:, -24:]).sum(dim=0).abs()[sure], torch.ones(24).double()[sure], 1e-8)


def direct(x, past, future=None):
    lag = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
    matrix = torch.where(lag >= 0, past[:, lag.abs()], 0 if future is None else future[:, lag.abs()])
    return torch.einsum("cts,bsc->btc", matrix, x)


@pytest.mark.parametrize("length", [1, 2, 17, 32])
@pytest.mark.parametrize("directions", [1, 2])
def test_the_fft_matches_direct_convolution(length, directions, monkeypatch):
    monkeypatch.setattr("llm.model.mixers.convolution._CPU_POINTS", 1)  # several groups of channels
    torch.manual_seed(0)
    x, taps = (
        torch.randn(2, length, 40, requires_grad=True),
        (0.2 * torch.randn(directions, 40, length)).requires_grad_(),
    )
    ours, expected = convolve(x, *taps), direct(x, *taps)
    close(ours, expected)
    close(*(torch.autograd.grad(y.sin().mean(dim=1).sum(), (x, taps)) for y in (ours, expected)))


@forms
def test_each_form_matches_its_formula(form):
    net = build(mixers=["spectral"], spectral=form)
    layer, phi, u = net.blocks[0].mixer, net.filters.values, torch.randn(2, 24, 32, generator=torch.manual_seed(0))
    signs = [1] if form["use_hankel_l"] else [1, (-1) ** torch.arange(24)]
    if form["form"] == "full":
        maps = layer.mix.view(-1, 4, 32, 32)
    else:  # M_k[a, c] = M_inputs[a, c] x M_filters[k, c]; the original form has the same for both branches
        maps = (layer.inputs.weight.T * layer.mix.view(-1, 4, 1, 32)).expand(len(signs), -1, -1, -1)
    terms = [
        direct(u, (sign * phi[:, k]).expand(32, -1)) @ maps[b, k] for b, sign in enumerate(signs) for k in range(4)
    ]
    ours = layer(u, Context({}, tables={"filters": phi}), None)
    close(ours, sum(terms))
    close(*(torch.autograd.grad(y.sin().mean(), list(layer.parameters())) for y in (ours, sum(terms))))


@forms
def test_it_is_causal_and_decodes_from_its_cache(form):
    net, ids = build(mixers=["spectral", "window"], window_size=4, spectral=form), tokens()
    logits, cache = net(ids), Cache(2)
    close(net(torch.cat([ids[:, :10], tokens(seed=1)[:, 10:]], dim=1))[:, :10], logits[:, :10])
    with torch.no_grad():
        close(torch.cat([net(part, cache=cache) for part in ids.split([5, 1, 1, 4, 13], dim=1)], dim=1), logits)


@pytest.mark.parametrize(("form", "sees"), [("tensordot", True), ("full", True), ("original", False)])
def test_only_the_original_form_is_blind_to_the_previous_token(form, sees):
    net, ids = build(mixers=["spectral"], spectral={"form": form, "num_filters": 4}), tokens()
    changed = ids.clone()
    changed[:, 9] = (ids[:, 9] + 1) % 101
    assert ((net(ids) - net(changed))[:, 10].abs().max() > 1e-4) == sees


@pytest.mark.parametrize(
    "settings",
    [
        {"mixers": ["spectral"], "spectral": FORMS[0]},
        {"mixers": ["spectral"], "spectral": FORMS[4]},
        {},
        {"mixers": ["window"], "window_size": 3, "positions": "alibi"},
    ],
    ids=str,
)
def test_a_flows_network_looks_both_ways_and_never_at_padding(settings):
    net, ids, time = (
        open_gates(build(head_spec=HeadSpec(cond_dim=8), **settings)),
        tokens(),
        torch.tensor([0.1, 0.5, 0.9]),
    )
    changed = ids.clone()
    changed[:, 10] = (ids[:, 10] + 1) % 101
    difference = (net(ids, time=time) - net(changed, time=time)).abs().amax(dim=(0, 2))
    assert difference[9] > 1e-4 and difference[11] > 1e-4
    close(net(changed, time=time, lengths=torch.tensor([10] * 3))[:, :10], net(ids[:, :10], time=time))
