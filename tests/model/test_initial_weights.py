import pytest
import torch

from llm.model.initial import TILE, InitRequest
from llm.seeds import derive_seed
from tests.model.nets import build

SHAPE = (500, 2100)  # large enough for tiles, and a multiple of them on neither side


def draw(rows, columns, shape=SHAPE, seed=7, used=None):
    return InitRequest(seed, shape, (slice(*rows), slice(*columns))).normal(0.5, rows=used)


@pytest.mark.parametrize("shape", [SHAPE, (500, 1100)], ids=["tiled", "one stream"])
def test_any_shard_has_the_values_of_the_whole_and_padding_rows_are_zero(shape):
    used = 490
    whole = draw((0, used), (0, shape[1]), (used, shape[1]))
    whole = torch.cat([whole, torch.zeros(shape[0] - used, shape[1])])
    for rows in [(0, 500), (31, 33), (64, 96), (470, 495), (493, 500), (500, 500)]:
        for columns in [(0, shape[1]), (1000, 1030), (1099, 1100)]:
            assert torch.equal(draw(rows, columns, shape, used=used), whole[slice(*rows), slice(*columns)])


def test_tiles_are_independent_normal_draws():
    whole = draw((0, 500), (0, 2100))
    assert whole.mean().item() == pytest.approx(0, abs=2e-3)
    assert whole.std().item() == pytest.approx(0.5, abs=2e-3)
    other_seed = draw((0, 480), (0, 2048), seed=8)
    tiles = torch.cat([whole[:480, :2048], other_seed]).unfold(0, 32, 32).unfold(1, 1024, 1024).reshape(60, -1)
    assert (tiles.corrcoef() - torch.eye(60)).abs().max() < 0.03


def test_a_shard_draws_only_the_tiles_that_it_touches():
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        draw((4096, 4096 + 64), (2048, 3072), shape=(2**13, 2**12))
    drawn = [tuple(event.input_shapes[0]) for event in profile.function_events if event.name == "aten::normal_"]
    assert drawn == [TILE, TILE]


def test_the_streams_are_the_documented_ones():
    """A small tensor has the values that release 1 gave it. A change here changes every config's run."""
    net = build(seed=3, n_layers=1, vocab_size=40_000)

    def stream(shape, seed):
        return torch.empty(shape).normal_(0, 0.15, generator=torch.Generator().manual_seed(seed))

    name = "blocks.0.mixer.q.weight"
    assert torch.equal(net.get_parameter(name), stream((32, 32), derive_seed(3, "init", name)))
    second_tile = derive_seed(derive_seed(3, "init", "embedding.weight"), 32, 0)
    assert torch.equal(net.embedding.weight[32:64], stream((32, 32), second_tile))
