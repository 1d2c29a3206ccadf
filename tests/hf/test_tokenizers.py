"""What a tokenizer has beyond its vocabulary survives every stored format, and SentencePiece models are converted."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dalsegno.models.exporting import export
from dalsegno.models.loaded import load_model
from llm.data.hub import hub_file
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import Corrupt, UserError
from tests.harness import ROOT, from_hub, prepare
from tests.model.stock import load_stock, save_ours, save_stock

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi."}]
TEMPLATES = {"default": "{% for m in messages %}{{ m.content }}{{ pad_token }}\n{% endfor %}", "tool_use": "tools"}
STOP_ID = ord("!")


def write_chat_files(folder, in_files=True):
    """The byte tokenizer, as a chat model's folder would have it."""
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_bytes(load_tokenizer("bytes").serialized)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "add_bos_token": False}
    config |= {"pad_token": {"__type": "AddedToken", "content": "~"}, "unk_token": "?"}
    if in_files:
        config["chat_template"] = "outdated"
        (folder / "chat_template.jinja").write_text(TEMPLATES["default"], newline="\r\n")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TEMPLATES["tool_use"])
    else:
        config["chat_template"] = [{"name": name, "template": text} for name, text in TEMPLATES.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, STOP_ID]}))


def check_export(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs.chat_template == TEMPLATES
    assert (theirs.pad_token_id, theirs.unk_token, theirs.eos_token_id) == (ord("~"), "?", 256)
    generation = load_stock(folder).generation_config
    assert (generation.eos_token_id, generation.pad_token_id) == ([256, STOP_ID], ord("~"))


@pytest.mark.parametrize("in_files", [True, False])
def test_templates_special_tokens_and_stop_ids_survive_both_export_formats(tmp_path, in_files):
    save_stock(tmp_path / "in")
    write_chat_files(tmp_path / "in", in_files)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "in").chat_template == TEMPLATES
    export(str(tmp_path / "in"), str(tmp_path / "ours"), format="dalsegno")
    export(str(tmp_path / "ours"), str(tmp_path / "out"))
    check_export(tmp_path / "out")
    assert load_tokenizer(str(tmp_path / "ours")).extras == load_tokenizer(str(tmp_path / "in")).extras
    export(str(tmp_path / "in"), str(tmp_path / "out"), overwrite=True)


def test_they_survive_prepared_data_and_a_checkpoint_in_a_mixture_with_a_set_that_has_none(
    tmp_path, new_run, corpus, dataset
):
    write_chat_files(tmp_path / "tokenizer")
    prepare([corpus], tmp_path / "data", tokenizer=str(tmp_path / "tokenizer"))
    assert load_tokenizer(str(tmp_path / "data")).extras == load_tokenizer(str(tmp_path / "tokenizer")).extras
    sources = f"data.sources={{plain: {{path: {dataset}}}, chat: {{path: {tmp_path / 'data'}}}}}"
    run = new_run("data.path=null", sources).train()
    export(run.location, str(tmp_path / "out"))
    check_export(tmp_path / "out")


def test_a_chat_model_keeps_them_through_further_training_with_a_longer_context(tmp_path, new_run):
    save_stock(tmp_path / "in", max_position_embeddings=8)
    write_chat_files(tmp_path / "in")
    run = new_run(f"load_path={tmp_path / 'in'}", "model={rope_scaling: {name: yarn, factor: 2}}")
    run.train("max_duration=3ba")
    shutil.rmtree(tmp_path / "in")
    run.train("max_duration=4ba")
    export(run.location, str(tmp_path / "out"))
    check_export(tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 8}


def test_smollm2_instruct_comes_back_with_its_template_and_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    save_stock(tmp_path / "in", vocab_size=49152, tie_word_embeddings=True, bos_token_id=1, eos_token_id=2)
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        shutil.copy(from_hub(lambda file=file: hub_file(name, file)), tmp_path / "in" / file)
    export(str(tmp_path / "in"), str(tmp_path / "out"))
    before, after = (transformers.AutoTokenizer.from_pretrained(tmp_path / folder) for folder in ("in", "out"))
    assert after.apply_chat_template(CHAT) == before.apply_chat_template(CHAT)
    assert after.special_tokens_map == before.special_tokens_map and after.unk_token and after.pad_token
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.bos_token_id, generation.eos_token_id, generation.pad_token_id) == (1, 2, 2)


@pytest.mark.parametrize("speculative", [False, True])
def test_generation_ends_at_any_stop_id(tmp_path, speculative):
    save_ours(tmp_path / "model", objective={"name": "multi_token", "heads": 2})
    model = load_model(tmp_path / "model", "cpu")
    passes = []

    def say(_module, _inputs, hidden):
        """Make the model say `ab!` over and over, whatever it is given."""
        passes.append(hidden)
        return torch.eye(32)[min(len(passes) - 1, 2)].expand_as(hidden)

    model.net.norm.register_forward_hook(say)
    with torch.no_grad():
        model.net.output.weight.zero_()[list(b"ab!"), [0, 1, 2]] = 1
    assert "!" in model.generate("x", 9, temperature=0, speculative=speculative)
    passes.clear()
    write_chat_files(tmp_path / "tokenizer")
    model.tokenizer.fill_in_from(load_tokenizer(str(tmp_path / "tokenizer")))
    assert model.generate("x", 9, temperature=0, speculative=speculative) == "xab" and len(passes) == 3


def test_a_tokenizer_without_any_is_described_as_release_1_described_it():
    stored = json.loads((ROOT / "tests/checkpoint/examples/version-1/export/dalsegno.json").read_text())
    assert load_tokenizer("bytes").describe() == stored["tokenizer"]


@pytest.mark.parametrize(
    "extras", [{"stop_ids": ["a"]}, {"chat_templates": 1}, {"special_tokens": {"vocab_file": "a"}}]
)
def test_a_stored_description_is_checked(extras):
    plain = load_tokenizer("bytes")
    with pytest.raises(Corrupt, match=next(iter(extras))):
        Tokenizer.restore(plain.serialized, plain.describe() | extras)


def train_sentencepiece(**options):
    lines = Path(json.decoder.__file__).read_text().splitlines()
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=450, num_threads=1, minloglevel=2, **options
    )
    return model.getvalue()


LLAMA_2 = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "split_digits": True}
LLAMA_2 |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True}
PARTS = [
    "the",
    "JSON",
    "decoder",
    "object",
    " ",
    "  ",
    "\n",
    "\t",
    "12",
    "é",
    "ﬁ",
    "東京",
    "🙂",
    "</s>",
    "<0x41>",
    "<turn>",
]


@pytest.mark.parametrize(
    "options",
    [
        LLAMA_2,
        LLAMA_2 | {"add_dummy_prefix": False, "user_defined_symbols": ["<turn>", "\n"], "pad_id": 3},
        {"model_type": "unigram", "bos_id": -1},
        {"model_type": "unigram", "byte_fallback": True, "user_defined_symbols": ["<turn>"]},
    ],
)
def test_a_folder_with_only_a_sentencepiece_model_gives_its_ids_and_text(tmp_path, options):
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**options))
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    ours = load_tokenizer(str(tmp_path)).copy()
    assert ours.fingerprint == load_tokenizer(str(tmp_path / "tokenizer.model")).fingerprint
    assert ours.vocab_size == 450 and ours.eos_id == theirs.eos_id() and ours.special_tokens["unk_token"] == "<unk>"
    assert [ours.bos_id, ours.pad_id] == [None if id < 0 else id for id in (theirs.bos_id(), theirs.pad_id())]

    @settings(derandomize=True, deadline=None, database=None, max_examples=150)
    @given(st.lists(st.sampled_from(PARTS), max_size=8).map("".join))
    def check(text):
        ids = ours.encode(text)
        assert ids == theirs.encode(text)
        assert theirs.unk_id() in ids or ours.decode(ids) == theirs.decode(ids)

    check()


def test_a_model_whose_tokenizer_is_a_sentencepiece_file_is_imported(tmp_path):
    save_stock(tmp_path, vocab_size=450, bos_token_id=1, eos_token_id=2)
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "tokenizer.model").write_bytes(train_sentencepiece(**LLAMA_2))
    expected = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode("a JSON text")
    tokenizer = load_model(tmp_path, "cpu").tokenizer
    assert tokenizer.as_prompt(tokenizer.encode("a JSON text")) == [1, *expected]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert load_model(tmp_path, "cpu").tokenizer.encode("a JSON text") == expected  # as transformers converts it


def test_a_sentencepiece_file_that_cannot_be_converted_says_why(tmp_path):
    for data, reason in [
        (b"IQ== 0\nIg== 1\n", "not a SentencePiece model"),
        (b"", "not a SentencePiece model"),
        (train_sentencepiece(model_type="char"), "words or characters"),
        (train_sentencepiece(model_type="bpe", treat_whitespace_as_suffix=True), "options that cannot be converted"),
    ]:
        (tmp_path / "tokenizer.model").write_bytes(data)
        with pytest.raises(UserError, match=reason):
            load_tokenizer(str(tmp_path))
