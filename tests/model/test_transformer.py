import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

from dalsegno.config_file import load_config
from llm.config.objective import NextTokenConfig
from llm.model import attention, masks, transformer
from llm.model.context import Cache
from llm.model.positions import alibi_slopes, rope_tables, rotate
from llm.model.transformer import Transformer
from llm.objectives.next_token import NextToken
from llm.parallel.plan import initialize
from tests.model.nets import batch_of, build, close, scramble_vectors, tokens

VARIANTS = [
    {},
    {"n_kv_heads": 2, "rope_layout": "interleaved", "qk_norm": True},
    {"n_kv_heads": 1, "positions": "alibi", "activation": "relu2", "logit_soft_cap": 3.0},
    {"positions": "learned", "norm": "layernorm", "bias": True, "activation": "gelu", "tie_embeddings": True},
    {"positions": "none", "head_dim": 6, "embedding_norm": True},
]
variants = pytest.mark.parametrize("settings", VARIANTS, ids=lambda settings: "-".join(map(str, settings.values())))
DOCUMENTS = torch.tensor([[0] * 5 + [1] * 12 + [2] * 7, [0] * 24, [0] + [1] * 23])


@variants
@pytest.mark.parametrize("documents", [None, DOCUMENTS], ids=["plain", "documents"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_no_token_sees_the_future(settings, documents, dropout):
    net, ids = build(**settings, attention_dropout=dropout), tokens()
    changed = torch.cat([ids[:, :10], tokens(seed=1)[:, 10:]], dim=1)
    before, after = ((torch.manual_seed(0), net(rows, documents=documents))[1] for rows in (ids, changed))
    assert torch.equal(before[:, :10], after[:, :10])
    assert (before[:, 10:] - after[:, 10:]).abs().max() > 0.01


@variants
def test_each_packed_document_gets_the_logits_it_has_alone(settings):
    net, ids = scramble_vectors(build(**settings)), tokens()
    packed = net(ids, documents=DOCUMENTS)
    for row in range(3):
        for number in DOCUMENTS[row].unique():
            own = DOCUMENTS[row] == number
            close(packed[row, own], net(ids[row, own][None])[0])


@variants
def test_cached_decoding_equals_the_full_pass(settings):
    net, ids = build(**settings), tokens()
    cache = Cache(len(net.blocks))
    with torch.no_grad():
        close(torch.cat([net(part, cache=cache) for part in ids.split([5, 1, 1, 4, 13], dim=1)], dim=1), net(ids))


@variants
def test_flex_attention_is_given_the_same_mask_and_scores(settings, monkeypatch):
    """The GPU's branch, through FlexAttention's uncompiled form."""
    net, ids, calls = build(**settings), tokens(), []

    def recorded(*arguments, **options):
        calls.append(1)
        return flex_attention(*arguments, **options)

    with torch.no_grad():
        expected = net(ids, documents=DOCUMENTS)
        monkeypatch.setattr(transformer, "uses_flex", lambda *_: True)
        monkeypatch.setattr(masks, "compiled", lambda function: function)
        monkeypatch.setattr(attention, "compiled", lambda function: recorded)
        close(net(ids, documents=DOCUMENTS), expected)
    assert len(calls) == 2


@pytest.mark.gpu
@variants
def test_gpu_kernels_match_the_cpu(settings):
    objective, results = NextToken(NextTokenConfig()), []
    for device in ("cpu", "cuda"):
        net = build(length=240, **settings | {"head_dim": 16}).to(device)
        batch = batch_of(objective, tokens(length=240)) | {"documents": DOCUMENTS.repeat_interleave(10, dim=1)}
        objective(net, {k: v.to(device) if torch.is_tensor(v) else v for k, v in batch.items()}).loss.backward()
        results.append([parameter.grad.cpu() for parameter in net.parameters()])
    close(*results, tolerance=1e-4)


@variants
def test_initialisation_fills_everything_whatever_the_device_it_was_declared_on(settings):
    eager = Transformer(build(**settings).config, 24)
    with torch.no_grad():
        for tensor in eager.state_dict().values():
            tensor.fill_(torch.nan)
    initialize(eager, 0)
    assert torch.equal(eager(tokens()), build(**settings)(tokens()))
    assert not torch.equal(eager(tokens()), build(seed=1, **settings)(tokens()))


def test_first_values_depend_on_the_name_and_not_on_the_rest_of_the_model():
    assert torch.equal(build().blocks[1].ffn.up.weight, build(n_layers=3, positions="learned").blocks[1].ffn.up.weight)
    assert torch.equal(build().embedding.weight[:101], build(pad_vocab_to=1).embedding.weight)


@pytest.mark.parametrize(("kind", "factor"), [("plain", 1), ("depth", 4**-0.5), ("total_depth", 6**-0.5), ("zero", 0)])
def test_residual_projections_are_scaled_once(kind, factor):
    block = build(d_model=128, n_layers=3, init={"std": 0.1, "residual": kind}).blocks[1]
    stds = [layer.weight.std().item() for layer in (block.mixer.out, block.ffn.down, block.ffn.up)]
    assert stds == pytest.approx([0.1 * factor, 0.1 * factor, 0.1], rel=0.03)


@pytest.mark.parametrize(("interleaved", "pair"), [(False, [1, 5]), (True, [2, 3])])
def test_rope_turns_each_pair_by_its_angle(interleaved, pair):
    x = torch.zeros(1, 1, 1, 8)
    x[..., pair[0]] = 1
    turned = rotate(x, *rope_tables(torch.tensor([[7]]), 8, 100.0), interleaved).flatten()
    angle = 7 * 100 ** (-2 / 8)
    assert turned[pair].tolist() == pytest.approx([math.cos(angle), math.sin(angle)], abs=1e-6)


def test_alibi_slopes():
    assert alibi_slopes(8, 0.25, "cpu").log2().tolist() == list(range(-3, -11, -1))
    assert alibi_slopes(6, 1.0, "cpu").log2().tolist() == [-2, -4, -6, -8, -1, -3]


def test_alibi_lowers_scores_by_distance():
    mask = masks.build_mask(build(positions="alibi").config, tokens(1, 3), 0, None, flex=False).dense
    assert mask[0, 0].tolist() == [[0, -math.inf, -math.inf], [-0.25, 0, -math.inf], [-0.5, -0.25, 0]]


def test_the_flop_formula_matches_a_counted_pass():
    net, ids = build(n_kv_heads=2), tokens()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        net(ids).sum().backward()
    assert counter.get_total_flops() == net.flops_per_token() * ids.numel()


@pytest.mark.parametrize(("recipe", "count"), [("125m", 113_044_992), ("1b", 1_179_191_296), ("7b", 7_391_686_656)])
def test_recipe_sizes(recipe, count):
    config = load_config(recipe)
    with torch.device("meta"):
        assert Transformer(config.model, config.max_seq_len).parameter_count() == count
    assert 19 < float(config.max_duration.removesuffix("tok")) / count < 21
