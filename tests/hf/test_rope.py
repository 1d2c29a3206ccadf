"""RoPE scaling and partial RoPE, against transformers' own classes."""

import json

import pytest
import torch
import torch.nn.functional as F

from dalsegno.config.load import load_config
from dalsegno.models.exporting import export
from dalsegno.models.loaded import load_model
from llm.config.model import ModelConfig
from llm.errors import RunError, UserError
from llm.hf.matching import read_hf_config
from llm.model.context import Cache
from llm.model.positions import rope_tables
from tests.model.nets import SMALL, build, close, tokens
from tests.model.stock import LLAMA, load_stock, save_ours, save_stock

ORIGINAL = {"original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 3.0, **ORIGINAL}
YARN = {"rope_type": "yarn", "factor": 4.0, **ORIGINAL}
BAND = {"beta_fast": 2.0, "beta_slow": 0.25}
LONG = tokens(2, 96)  # four times the original length


def in_layout(folder, version, rope_theta=500.0, rope_scaling=None, **partial):
    """Rewrite a config.json as that major version of transformers saves it."""
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor"):
        config.pop(key, None)
    if version == 4:
        config |= {"rope_theta": rope_theta, "rope_scaling": rope_scaling, **partial}
    else:
        config["rope_parameters"] = {"rope_theta": rope_theta, **(rope_scaling or {"rope_type": "default"}), **partial}
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "rope"),
    [
        ("Llama", {"rope_scaling": LINEAR}),
        ("Llama", {"rope_scaling": LLAMA3}),
        ("Llama", {"rope_scaling": YARN}),
        ("Llama", {"rope_scaling": {"type": "yarn", "factor": 2.0}}),
        ("Llama", {"rope_scaling": YARN | BAND | {"truncate": False}}),
        ("Llama", {"rope_scaling": YARN | {"beta_fast": 0.5, "beta_slow": 0.5, "truncate": False}}),
        ("Llama", {"rope_scaling": YARN | {"attention_factor": 0.9, "mscale": 2.0, "mscale_all_dim": 1.0}}),
        ("Mistral", {"rope_scaling": YARN | {"mscale": 0.707}}),
        ("Qwen3", {"rope_scaling": YARN | BAND | {"mscale": 0.707, "mscale_all_dim": 1.3}}),
        ("Starcoder2", {"rope_scaling": LLAMA3}),
        ("Mixtral", {"rope_scaling": LINEAR}),
        ("Phi3", {"partial_rotary_factor": 0.75}),
        ("Glm", {"partial_rotary_factor": 0.25}),
        ("Glm", {"partial_rotary_factor": 0.5, "rope_scaling": YARN | BAND}),
    ],
)
def test_import_decoding_gradients_and_export_agree_with_transformers(tmp_path, kind, rope):
    folder = tmp_path / "in"
    settings = {"head_dim": 16, "max_position_embeddings": 96, "pad_token_id": None, "initializer_range": 0.1}
    theirs = save_stock(folder, kind, **settings, **json.loads(json.dumps(rope)))  # transformers edits its arguments
    expected = theirs(LONG).logits
    in_layout(folder, 4, **rope)
    net = load_model(folder, "cpu").net
    in_layout(folder, 5, **rope)
    assert load_model(folder, "cpu").net.config == net.config

    logits = net(LONG)
    close(logits, expected)
    for side in (logits, expected):
        F.cross_entropy(side[:, :-1].flatten(0, 1), LONG[:, 1:].flatten()).backward()
    close(net.embedding.weight.grad[:257], theirs.get_input_embeddings().weight.grad)

    with torch.no_grad():
        cache = Cache(len(net.blocks))
        close(torch.cat([net(part, cache=cache) for part in LONG.split([20, 73, 1, 1, 1], dim=1)], dim=1), expected)
        export(str(folder), str(tmp_path / "out"), format="transformers")
        close(load_stock(tmp_path / "out")(LONG).logits, expected)
        net.set_context(net.config.with_rope(500.0, None, 96), 96)
        assert "rope_scaling" not in rope or (net(LONG) - expected).abs().max() > 1e-3  # the scaling does show


@pytest.mark.parametrize(
    ("settings", "held_by"),
    [
        ({"rope_fraction": 0.5, "n_kv_heads": 2, "mixers": ["window"], "window_size": 30}, "Phi3ForCausalLM"),
        ({"rope_fraction": 0.75, "rope_layout": "interleaved"}, "Phi3ForCausalLM"),
        ({"rope_fraction": 0.75, "rope_scaling": {"name": "yarn", "factor": 4}}, "GlmForCausalLM"),
        ({"rope_scaling": {"name": "llama3", "factor": 4}, "rope_layout": "interleaved"}, "LlamaForCausalLM"),
    ],
)
@torch.no_grad()
def test_our_models_go_to_a_class_that_honours_their_rope(tmp_path, settings, held_by):
    net = save_ours(tmp_path / "in", **settings)
    assert export(str(tmp_path / "in"), str(tmp_path / "out"))["class"] == held_by
    close(load_stock(tmp_path / "out")(LONG).logits, net(LONG))
    close(load_model(tmp_path / "out", "cpu").net(LONG), net(LONG))


def test_partial_rope_that_no_class_honours_takes_our_format_under_a_new_version(tmp_path):
    net = save_ours(tmp_path / "in", rope_fraction=0.5, qk_norm=True)
    assert "model.rope_fraction=0.5" in export(str(tmp_path / "in"), str(tmp_path / "out"))["reason"]
    assert json.loads((tmp_path / "out/dalsegno.json").read_text())["version"] == 2
    close(load_model(tmp_path / "out", "cpu").net(LONG), net(LONG), 0)


def test_an_export_is_refused_if_transformers_would_differ_only_on_long_sequences(tmp_path, monkeypatch):
    scaling = {"name": "llama3", "factor": 8, "original_max_seq_len": 2**19}
    save_ours(tmp_path / "in", rope_theta=1e9, rope_scaling=scaling)
    monkeypatch.setattr("llm.hf.family.write_scaling", lambda _: None)
    monkeypatch.setattr("llm.hf.matching._lost_settings", lambda *_: [])
    monkeypatch.setattr("llm.hf.matching.FAMILIES", [read_hf_config(LLAMA_31, "")[0]])
    with pytest.raises(RunError, match="other frequencies of RoPE"):
        export(str(tmp_path / "in"), str(tmp_path / "out"))
    assert not (tmp_path / "out").exists()


LLAMA_31 = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA3 | {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN | {"factor": 16.0},
        LINEAR | {"factor": 3.0},
    ],
)
def test_the_tables_agree_at_the_sizes_of_llama_3_1(scaling):
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    if scaling["rope_type"] != "linear":
        scaling = scaling | {"original_max_position_embeddings": 8192}
    model = read_hf_config(LLAMA_31 | {"rope_scaling": scaling}, "it")[1].model
    positions = torch.arange(0, 131072, 997)[None]
    theirs = LlamaRotaryEmbedding(LlamaConfig(**LLAMA_31, rope_scaling=dict(scaling)))(torch.zeros(1), positions)
    ours = rope_tables(positions, model.rope_channels, model.rope_theta, model.rope_scaling)
    close([table[:, :, 0] for table in ours], [table[..., :64] for table in theirs], 1e-6)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic is not among"),
        ({"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4}}, "longrope is not among"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 2}}, "extrapolation_factor is no option of yarn"),
        ({"rope_scaling": YARN, "rope_parameters": {"rope_type": "default"}}, "rope_parameters says otherwise"),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 12}, "top level has another"),
        ({"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}}, "partial_rotary_factor is 0.5"),
        ({"model_type": "phi3", "rope_scaling": YARN}, "Phi3ForCausalLM does not compute yarn"),
        ({"model_type": "phi3", "partial_rotary_factor": 0.4}, "cannot pair up 3 channels"),
    ],
)
def test_what_we_lack_or_transformers_reads_in_two_ways_is_refused_by_name(changes, named):
    with pytest.raises(UserError, match=named):
        read_hf_config(LLAMA | {"model_type": "llama", "vocab_size": 257} | changes, "it")


def test_the_original_length_is_the_one_trained_at_before_the_scaling(tmp_path):
    def original_length(*overrides):
        return load_config("tiny", ["max_seq_len=96", "save_folder=null", *overrides]).model.original_seq_len

    yarn = "model.rope_scaling={name: yarn, factor: 4}"
    start = [f"load_path={tmp_path}", "load_weights_only=true"]
    assert original_length(yarn) == 96
    save_stock(tmp_path)
    assert original_length(*start, yarn) == original_length(*start, "model={}", yarn) == 24
    assert original_length(*start, yarn, "model.rope_scaling.original_max_seq_len=48") == 48
    in_layout(tmp_path, 4, rope_scaling=LLAMA3 | {"original_max_position_embeddings": 12})
    assert original_length(*start, "model={}") == original_length(*start, "model={}", yarn) == 12


def test_compiled_blocks_follow_a_new_rope_and_compile_anew_only_for_a_new_length():
    torch.compiler.reset()
    graphs = []

    def count_graph(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    scaled = build(24, n_layers=1, rope_fraction=0.5, rope_scaling={"name": "yarn", "factor": 4})
    net = build(24, n_layers=1, rope_fraction=0.5)
    net.blocks[0].forward = torch.compile(net.blocks[0].forward, backend=count_graph, dynamic=False, fullgraph=True)
    net(LONG[:, :24])
    for length, expected_graphs in [(24, 1), (96, 2)]:
        net.set_context(scaled.config, length)
        close(net(LONG[:, :length]), scaled(LONG[:, :length]))
        assert len(graphs) == expected_graphs


def test_a_built_network_takes_a_new_rope_and_length():
    longer = ModelConfig(**SMALL, rope_theta=500, rope_scaling={"name": "yarn", "factor": 4})
    net = build(24)
    net.set_context(longer, 96)
    expected = build(96, rope_theta=500, rope_scaling={"name": "yarn", "factor": 4, "original_max_seq_len": 24})
    assert net.max_seq_len == 96 and torch.equal(net(LONG), expected(LONG))
    with pytest.raises(ValueError, match="only rope_theta and rope_scaling"):
        net.set_context(ModelConfig(**SMALL, qk_norm=True), 96)
    for settings in ({"positions": "learned"}, {"mixers": ["spectral"], "spectral": {"num_filters": 4}}):
        fixed = build(24, **settings)
        assert fixed.config.weights_fix_seq_len
        with pytest.raises(UserError, match="cannot change from 24 to 96"):
            fixed.set_context(fixed.config, 96)
