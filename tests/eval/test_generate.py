import pytest
import torch

from llm.errors import UserError
from llm.eval.generate import SamplingParams, generate
from tests.model.nets import build, tokens

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(20_000, 4)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (SamplingParams(), [0.1, 0.5, 0.15, 0.25]),
        (SamplingParams(temperature=0.5), [0.01, 0.25, 0.0225, 0.0625]),
        (SamplingParams(temperature=0), [0, 1, 0, 0]),
        (SamplingParams(top_k=2), [0, 0.5, 0, 0.25]),
        (SamplingParams(top_p=0.8), [0, 0.5, 0.15, 0.25]),
        (SamplingParams(vocab_size=3), [0.1, 0.5, 0.15, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(sampling, weights):
    shares = sampling.sample(LOGITS, torch.Generator().manual_seed(0)).flatten().bincount(minlength=4) / len(LOGITS)
    assert shares.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=0.012)
    assert [share == 0 for share in shares] == [weight == 0 for weight in weights]


def test_greedy_text_is_that_of_full_passes():
    net, ids = build(), tokens(2, 4)
    new = generate(net, ids, 20, SamplingParams(temperature=0))
    for _ in range(20):
        ids = torch.cat([ids, net(ids)[:, -1:].argmax(dim=-1)], dim=1)
    assert torch.equal(new, ids[:, 4:])


def test_no_padding_id_is_drawn_even_past_the_context_length():
    net = build(positions="learned")
    with torch.no_grad():
        net.output.weight[101:] = 100 * torch.randn(27, 32)
    new = generate(net, tokens(8, 4), 60, SamplingParams(temperature=5))
    assert new.shape == (8, 60)
    assert new.max() < 101


def test_a_prompt_that_does_not_fit_is_refused():
    with pytest.raises(UserError, match="25 tokens"):
        generate(build(), tokens(1, 25), 1, SamplingParams())
