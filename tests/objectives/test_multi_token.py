import pytest
import torch
import torch.nn.functional as F

from llm.eval.generate import SamplingParams, generate
from llm.eval.speculative import speculative_decode
from llm.objectives.next_token import NextToken
from tests.model.nets import batch_of, build, close, fit, tokens

THREE = NextToken(heads=3)
PERIOD = torch.tensor([5, 9, 2, 7, 1, 8, 3])


def test_gradients_equal_those_of_the_plainly_summed_loss():
    objective, ids = NextToken(heads=3, z_loss=0.01), tokens()
    net, labels = build(n_layers=4, head_spec=objective.head_spec), ids.masked_fill(tokens(seed=2) < 40, -100)
    ours, logits, losses = objective(net, batch_of(objective, ids, labels)), net(ids, all_heads=True), []
    penalty = 0
    for head in range(3):
        own, targets = logits[head, :, : -1 - head].flatten(0, 1), labels[:, 1 + head :].flatten()
        losses.append(F.cross_entropy(own, targets))
        penalty += 0.01 * own.logsumexp(dim=1)[targets != -100].square().mean()
    close([ours.terms[name] for name in ("head_0", "head_1", "head_2", "z")], [*losses, penalty])
    close(*(torch.autograd.grad(loss, list(net.parameters())) for loss in (ours.loss, sum(losses) + penalty)))


def test_heads_stand_side_by_side_and_the_first_is_a_plain_model():
    net, ids = build(n_layers=4, head_spec=THREE.head_spec), tokens()
    assert torch.equal(net(ids), build(n_layers=2)(ids))
    used = torch.autograd.grad(net(ids, all_heads=True)[2].sum(), [block.ffn.up.weight for block in net.blocks])
    assert [bool(gradient.any()) for gradient in used] == [True, False, False, True]
    assert THREE(net, batch_of(THREE, ids, validation=True)).terms == {}


def test_no_head_looks_beyond_the_start_of_the_next_document():
    batch = batch_of(THREE, torch.arange(6)[None], documents=torch.tensor([[0, 0, 0, 1, 1, 1]]))
    assert batch["ahead"][0].tolist() == [[1, 2, 3, 4, 5, -100], [2, 3, -100, 5, -100, -100], [3] + [-100] * 5]


@pytest.fixture(scope="module")
def periodic():
    torch.manual_seed(0)
    return fit(
        build(n_layers=3, head_spec=THREE.head_spec),
        THREE,
        lambda: PERIOD[(torch.randint(7, (8, 1)) + torch.arange(24)) % 7],
        40,
    )


def test_each_head_learns_its_own_offset(periodic):
    guesses = periodic(PERIOD[None], all_heads=True).argmax(dim=-1)[:, 0]
    assert guesses.tolist() == [PERIOD.roll(-1 - head).tolist() for head in range(3)]


def test_good_drafts_save_passes(periodic):
    result = speculative_decode(periodic, PERIOD[None, :2], 19, 101, [])
    assert result.token_ids == PERIOD.repeat(3)[2:].tolist()
    assert (result.passes, result.drafted, result.accepted) == (7, 12, 12)


@pytest.mark.parametrize(
    "settings",
    [{}, {"mixers": ["spectral", "window"], "window_size": 3}, {"moe": {"num_experts": 4, "top_k": 2}}],
    ids=str,
)
@pytest.mark.parametrize("stop", [None, 2])
def test_speculation_gives_exactly_the_greedy_text_even_past_the_context(settings, stop):
    net, prompt = build(n_layers=4, head_spec=THREE.head_spec, **settings), tokens(1, 4)
    stop_ids = [] if stop is None else [stop]
    result = speculative_decode(net, prompt, 70, 4, stop_ids)  # among four ids, some drafts are right by chance
    assert result.token_ids == generate(net, prompt, 70, SamplingParams(0, vocab_size=4), 0, stop_ids)[0].tolist()
    assert stop is not None or 0 < result.accepted < result.drafted
