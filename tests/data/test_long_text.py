"""Long runs of digits or dashes, whose tokens depend on where the run starts or ends."""

import random
import zlib

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, pre_tokenizers

from llm.config.data import PrepareConfig
from llm.data.prepare import long_text
from llm.data.prepare.encoder import RecordEncoder
from llm.data.tokenizer import Tokenizer, load_tokenizer
from tests.harness import from_hub


def digits(count):
    return "".join(random.Random(0).choices("0123456789", k=count))


def grouping_bpe():
    """Like GPT-4's: digits go in threes from the start of a run, and dashes merge in pairs."""
    merges = [("-", "-"), ("--", "--"), ("----", "----"), *((a, b) for a in "0123456789" for b in "0123456789")]
    tokens = [*"0123456789-ab ", *(first + second for first, second in merges)]
    backend = tokenizers.Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}| ?[ab]+|-+"), "isolated")
    backend.decoder = decoders.Fuse()
    return backend


def unigram():
    """Like T5's: it adds a space to the start of its input, and weighs all the ways to divide a word."""
    tokens = ["<unk>", *"\u25810123456789-ab", "---", "-------", "00", "000", "\u2581a", "ab"]
    backend = tokenizers.Tokenizer(models.Unigram([(token, -2.0) for token in tokens], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend


BACKENDS = [grouping_bpe(), unigram()]


def in_chunks(backend, text, chunk_size=300):
    """The token ids, and the length of the longest piece of text that the tokenizer was given."""
    sizes = []

    def tokenize(piece):
        sizes.append(len(piece))
        return backend.encode(piece).ids

    return np.concatenate(list(long_text.tokenize_in_chunks(text, tokenize, chunk_size))).tolist(), max(sizes)


RUNS = st.tuples(st.sampled_from(["-", "0", "7", "1234567", "ab", "a b "]), st.integers(1, 900))


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.sampled_from(BACKENDS), st.lists(RUNS, min_size=1, max_size=4))
def test_runs_keep_the_tokenizers_own_ids(backend, runs):
    text = "".join((unit * length)[:length] for unit, length in runs)
    assert in_chunks(backend, text)[0] == backend.encode(text).ids


@pytest.mark.parametrize("backend", BACKENDS, ids=["bpe", "unigram"])
@pytest.mark.parametrize("run", ["-" * 2501, "0" * 2501, digits(2501)], ids=["dashes", "zeros", "digits"])
def test_past_the_limit_memory_is_bounded_and_the_text_stays_the_same(monkeypatch, backend, run):
    monkeypatch.setattr(long_text, "MAX_UNCUT_CHARACTERS", 500)
    text = f"a b{run} ab"
    token_ids, longest_piece = in_chunks(backend, text)
    assert backend.decode(token_ids) == text
    assert longest_piece < 1300


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_300_000_digits_or_dashes_with_public_tokenizers(name):
    tokenizer = from_hub(lambda: load_tokenizer(name))
    encoder = RecordEncoder(tokenizer, PrepareConfig(eos=False), 16)
    for run in ("-" * 300_001, "0" * 300_001, digits(300_001)):
        text = f"It starts: {run} and ends."
        assert encoder.encode(text).tolist() == tokenizer.encode(text)


@pytest.mark.parametrize(
    ("backend", "checksum"), [(grouping_bpe(), 3517455205), (unigram(), 1517480046)], ids=["bpe", "unigram"]
)
def test_release_1s_rules_give_the_ids_that_release_1_gave(monkeypatch, backend, checksum):
    monkeypatch.setattr("llm.data.prepare.encoder.CHUNK_SIZE", 300)
    text = f"a b{'-' * 1001} ab {digits(1001)}" + " ab" * 300
    encoder = RecordEncoder(Tokenizer(backend, "test", None), PrepareConfig(eos=False, input_rules=1), 16)
    assert zlib.crc32(encoder.encode(text).tobytes()) == checksum
