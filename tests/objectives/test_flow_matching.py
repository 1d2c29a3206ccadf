"""The `flow-matching` package serves for comparison only."""

import math

import pytest
import torch
import torch.nn.functional as F

from llm.config.objective import FlowMatchingConfig
from llm.eval import euler
from llm.eval.generate import SamplingParams
from llm.model.transformer import OutputLayer
from llm.objectives.flow_matching import FlowMatching
from llm.objectives.fused_loss import fused_loss
from tests.model.nets import batch_of, build, close, fit, open_gates, scramble_vectors, tokens


def flow_of(vocab_size=101, **settings):
    return FlowMatching(FlowMatchingConfig(cond_dim=16, **settings), vocab_size)


def their_path(exponent):
    pytest.importorskip("flow_matching")
    from flow_matching.path import MixtureDiscreteProbPath
    from flow_matching.path.scheduler import PolynomialConvexScheduler

    return MixtureDiscreteProbPath(PolynomialConvexScheduler(n=exponent))


@pytest.mark.parametrize("source", ["mask", "uniform"])
@pytest.mark.parametrize(("loss", "cap"), [("cross_entropy", None), ("generalized_kl", None), ("generalized_kl", 5.0)])
def test_losses_and_gradients_match_the_package(source, loss, cap):
    path, flow, ids = their_path(2.0), flow_of(source=source, loss=loss, exponent=2.0), tokens()
    from flow_matching.loss import MixturePathGeneralizedKL

    net = scramble_vectors(open_gates(build(head_spec=flow.head_spec, output_bias=True, logit_soft_cap=cap)))
    batch = batch_of(flow, ids)
    logits, ours = net(batch["noised"], time=batch["time"]), flow(net, batch).loss
    assert logits.shape[-1] == 101 + (source == "mask")
    if loss == "cross_entropy":
        expected = F.cross_entropy(logits.flatten(0, 1), ids.flatten())
    else:
        expected = MixturePathGeneralizedKL(path)(logits=logits, x_1=ids, x_t=batch["noised"], t=batch["time"])
    close(ours, expected)
    close(*(torch.autograd.grad(value, list(net.parameters())) for value in (ours, expected)))


def test_the_kl_is_the_same_in_any_chunks():
    hidden, layer = torch.randn(72, 8), OutputLayer(torch.randn(101, 8), 101, None)
    settings = {"current": tokens(seed=1).where(tokens() < 50, tokens()), "weights": 1 + tokens(seed=2) / 50}
    close(*(fused_loss(layer, hidden, tokens(), chunk=chunk, **settings).total / 72 for chunk in (5, None)))


class Fixed(torch.nn.Module):
    """Predicts one distribution everywhere, and notes what it is shown."""

    def __init__(self):
        super().__init__()
        self.shares, self.inputs = torch.tensor([0.6, 0.3, 0.1, 0.0]), []

    def forward(self, x, readout=None, t=None, time=None):
        self.inputs.append(x.clone())
        if readout is None:
            return self.shares.expand(*x.shape, 4)
        return readout(OutputLayer(self.shares.clamp(min=1e-30).log()[:, None], 4, None), torch.ones(*x.shape, 1))


def test_euler_steps_move_tokens_as_the_packages_do(monkeypatch):
    path, flow, ours, theirs = their_path(2.0), flow_of(3, exponent=2.0), Fixed(), Fixed()
    from flow_matching.solver import MixtureDiscreteEulerSolver

    start = torch.full((100, 1000), 3)
    euler.sample_flow(ours, flow, start, start > 0, 4, SamplingParams(), seed=0)
    torch.manual_seed(0)
    MixtureDiscreteEulerSolver(theirs, path, vocabulary_size=4).sample(start, step_size=0.25)
    assert len(ours.inputs) == len(theirs.inputs) == 4
    for mine, other in zip(ours.inputs, theirs.inputs, strict=True):
        close(*(x.flatten().bincount(minlength=4) / x.numel() for x in (mine, other)), tolerance=0.007)
    schedule = path.scheduler(torch.tensor(0.5))
    rate = (schedule.d_alpha_t / (1 - schedule.alpha_t)).item()
    assert euler.jump_probability(flow, 0.5, 0.75) == pytest.approx(1 - math.exp(-0.25 * rate), rel=1e-6)


def test_noise_follows_the_place_in_the_stream_and_spares_what_is_not_scored():
    flow, ids = flow_of(exponent=2.0), tokens(4, 4000)
    labels = ids.masked_fill(torch.arange(4000) < 1000, -100)
    batch, later = (batch_of(flow, ids, labels, start=start) for start in (0, 2))
    assert torch.equal(batch["noised"][2:] == 101, later["noised"][:2] == 101)
    assert torch.equal(batch["noised"][:, :1000], ids[:, :1000])
    close((batch["noised"] == ids)[:, 1000:].float().mean(dim=1), batch["time"] ** 2, tolerance=0.03)
    reseeded = FlowMatching(flow.config, 101, seed=5)
    assert not torch.equal(batch_of(reseeded, ids, labels)["noised"], batch["noised"])
    assert torch.equal(*(batch_of(own, ids, validation=True)["noised"] for own in (flow, reseeded)))


def test_the_first_loss_is_that_of_a_uniform_guess_and_time_keeps_its_precision():
    flow = flow_of()
    net = build(head_spec=flow.head_spec, init={"output_std": "zero"})
    assert flow(net, batch_of(flow, tokens())).loss.item() == pytest.approx(math.log(102))
    seen = []
    net.time.first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    with torch.autocast("cpu", torch.bfloat16):
        net(tokens(1), time=torch.tensor([0.9985]))
    assert seen[0][0, 0].item() == pytest.approx(math.cos(0.9985), abs=1e-6)


ROWS, SHARES = torch.tensor([[0, 0, 1], [1, 2, 2], [2, 1, 0], [0, 1, 1]]), torch.tensor([0.4, 0.3, 0.2, 0.1])


@pytest.mark.parametrize(("source", "loss"), [("mask", "cross_entropy"), ("uniform", "generalized_kl")])
@pytest.mark.slow
def test_on_a_toy_distribution_samples_converge_and_the_elbo_bounds_the_likelihood(source, loss):
    torch.manual_seed(0)
    flow = flow_of(3, source=source, loss=loss, elbo_levels=32)
    net = build(3, head_spec=flow.head_spec, vocab_size=3, pad_vocab_to=1, positions="learned", n_layers=1)
    fit(net, flow, lambda: ROWS[torch.multinomial(SHARES, 96, replacement=True)], 500)
    blank, code = torch.zeros(3000, 3, dtype=torch.int64), torch.tensor([9, 3, 1])
    distances = []
    for steps in (1, 64):
        samples = euler.sample_flow(net, flow, blank, blank == 0, steps, SamplingParams(), seed=0)
        model = (samples @ code).bincount(minlength=27) / len(samples)
        distances.append((model - torch.zeros(27).index_add(0, ROWS @ code, SHARES)).abs().sum() / 2)
    assert samples.max() < 3 and distances[1] < 0.08 < 0.4 < distances[0]

    data = ROWS.repeat_interleave((SHARES * 1000).round().long(), dim=0)
    bound = flow.elbo(net, batch_of(flow, data, validation=True)).item() / len(data)
    likelihood = -(SHARES * model[ROWS @ code].log()).sum().item()
    noise = 0.05  # of the two estimates together
    assert -(SHARES * SHARES.log()).sum() < likelihood < bound + noise
    # From masks the bound is tight at the optimum. From uniform ids it is not: the model cannot tell what has jumped.
    assert source == "uniform" or bound < likelihood + 0.15

    given = torch.tensor([[1, -1, 2]] * 200)
    filled = euler.sample_flow(net, flow, given, given < 0, 64, SamplingParams(), seed=0)
    assert (filled[:, [0, 2]] == given[:, [0, 2]]).all() and (filled[:, 1] == 2).float().mean() > 0.9
