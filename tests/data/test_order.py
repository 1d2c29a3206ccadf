"""The order of one source, and the interleaving of several."""

import collections
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.data.stream.mixture import count_draws, interleave_sources
from llm.data.stream.order import Stream
from llm.data.stream.past import release_1_plan
from llm.data.stream.permutation import hash_integers, permute
from llm.data.stream.plan import StreamPlan
from llm.data.stream.ranges import TokenRanges
from llm.errors import UserError
from llm.schedule import Stage
from tests.data.streams import batches, flat, made_up_source, new_plan, resumed_plan, sequences_at, stages_of
from tests.harness import ROOT

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)
ONE = {"a": None}


def rows_of(sequences, row_length=4):
    return [addresses[0] // row_length for _, _, addresses in sequences]


def first_rows(count, shard_rows, seed=1, **config):
    sources = {"a": made_up_source(shard_rows, **config)}
    return rows_of(flat(batches(new_plan([Stage(count, 4, ONE)], sources), sources, [0], seed)))


def test_the_hash_is_splitmix64():
    # The first outputs of the reference generator from the seed 1234567.
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert hash_integers(np.arange(3), 1234567).tolist() == expected


def test_a_permutation_of_any_size_is_one_to_one_and_even():
    for size in [*range(1, 40), 1000, 4097]:
        assert sorted(permute(np.arange(size), size, key=size).tolist()) == list(range(size))
    keys = hash_integers(np.arange(20_000), 0)
    for size in (3, 5, 10):
        first, second = (permute(np.full(len(keys), index), size, keys) for index in (0, 1))
        counts = np.array(list(collections.Counter(zip(first, second, strict=True)).values()))
        expected = len(keys) / (size * (size - 1))
        assert len(counts) == size * (size - 1) and np.abs(counts - expected).max() < 5 * expected**0.5


def test_version_2_never_changes():
    """Stored runs go on in this order, also after a change of length, a source's growth and a withheld skip."""
    assert first_rows(8, [40, 40, 23]) == [15, 65, 82, 11, 51, 0, 100, 27]
    config = {"num_canonical_nodes": 2, "shuffle_block_size": 8}
    sources = {"a": made_up_source([40, 40, 23], **config), "b": made_up_source([9, 9], **config)}
    stages = stages_of((3, 4, 4, {"a": 7, "b": 3}), (1, 4, 12, {"a": 1, "b": 1}))
    plan = new_plan(stages, sources)
    sources["b"] = made_up_source([9, 9, 5], **config)
    plan = resumed_plan(plan, 4, stages, sources, [plan.skip(*plan.span_at(5))])
    assert plan == StreamPlan.from_json(json.loads((ROOT / "tests/checkpoint/examples/stream-1.json").read_text()))
    assert [rows_of(batch) for batch in batches(plan, sources, [3, 4, 10**6])] == [
        [49, 8, 19, 13],
        [0, 8, 18, 58],
        [4, 101, 13, 9],
    ]


def test_version_1_never_changes():
    sources = {"a": made_up_source([40, 40, 23])}
    plan = release_1_plan(Stage(103, 4, ONE), sources, [])
    passes = [rows_of(batch) for batch in batches(plan, sources, range(3))]
    assert all(sorted(rows) == list(range(103)) for rows in passes)
    assert passes[0][:8] == [43, 46, 55, 64, 69, 75, 78, 85]  # as release 1 gives them


@pytest.mark.parametrize("num_rows", [5, 16, 103])
def test_each_pass_and_each_seed_has_an_order_of_its_own(num_rows):
    rows = first_rows(3 * num_rows, [num_rows])
    passes = [rows[start : start + num_rows] for start in range(0, len(rows), num_rows)]
    assert all(sorted(each) == list(range(num_rows)) for each in passes)
    assert passes[0] != passes[1] != passes[2]
    assert passes[0] != first_rows(num_rows, [num_rows], seed=2)
    assert first_rows(2 * num_rows, [2, num_rows - 2], shuffle=False) == 2 * list(range(num_rows))


def test_the_shuffle_leaves_no_trace_of_the_stored_order():
    rows = np.array(first_rows(20_000, [20_000]))
    assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 0.01
    # Stored neighbours are as far apart as under a uniform shuffle: a third of the pass on average.
    distances = np.abs(np.diff(np.argsort(rows))) / len(rows)
    assert distances.mean() == pytest.approx(1 / 3, abs=0.01)


def test_a_node_reads_few_shards_at_a_time_and_each_shard_once():
    sources = {"a": made_up_source([50] * 200, num_canonical_nodes=4, shuffle_block_size=200)}
    plan = new_plan([Stage(40, 4, ONE)], sources)
    stream = Stream(plan.segments, sources, seed=1)
    steps_by_shard = [collections.defaultdict(list) for _ in range(4)]
    for step in range(250):
        for index, slot in enumerate(stream.batch(*plan.span_at(step))):
            steps_by_shard[index // 10][slot.location.spans[0][0] // 200].append(step)
    assert sum(map(len, steps_by_shard)) == 200  # no two machines share one
    for machine in steps_by_shard:
        assert all(steps[-1] - steps[0] < 20 for steps in machine.values())  # a block lasts 20 steps
        assert sorted(machine) != list(machine)


def test_a_batch_near_the_end_of_15_trillion_tokens_takes_a_few_arrays_of_shards():
    sources = {"a": made_up_source(np.full(10**6, 3700), row_length=4096)}
    stages = stages_of((3_000_000, 1024, 4096, ONE), (1, 128, 32768, ONE))
    tracemalloc.start()
    try:
        plan = new_plan(stages, sources)
        slots = Stream(plan.segments, sources, seed=1).batch(*plan.span_at(3_600_000))
        spans = [slot.location.spans for slot in slots]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 150 * 10**6
    assert {slot.location.pass_index for slot in slots} == {0}
    assert sum(len(each) == 1 for each in spans) >= 126  # the text runs on, but for the edge of a shard


def test_after_a_change_of_length_rows_are_joined_to_their_neighbours():
    sources = {"a": made_up_source([1200], num_canonical_nodes=2, shuffle_block_size=100, document_masking=True)}
    plan = new_plan(stages_of((1, 40, 4, ONE), (1, 290, 16, ONE)), sources)
    spans = [slot.location.spans for slot in sorted(Stream(plan.segments, sources, 1).batch(*plan.span_at(1)))]
    assert all(len(each) == 1 for each in spans[:250])  # the blocks that were not open
    assert sum(len(each) for each in spans[250:]) < 2 * 40  # most of their leftovers are still neighbours too

    scattered = max(spans, key=len)
    sample = sources["a"].read(scattered, 16)
    jumps = np.flatnonzero(np.diff(sample.token_ids) != 1) + 1
    assert len(jumps) > 0 and sample.boundaries.tolist() == jumps.tolist()
    assert sources["a"].read(spans[0], 16).boundaries is None
    assert made_up_source([1200]).read(scattered, 16).boundaries is None  # without document masking


def test_examples_are_joined_whole_and_never_cut():
    source = made_up_source([30], kind="examples")
    sources = {"a": source}
    plan = new_plan(stages_of((1, 6, 4, ONE), (1, 12, 11, ONE)), sources)
    for slot in Stream(plan.segments, sources, 1).batch(*plan.span_at(1)):
        sample = source.read(slot.location.spans, 11)
        assert (sample.token_ids % 4).tolist() == [0, 1, 2, 3] * 2 and sample.boundaries.tolist() == [4]
    for random_window in (False, True):
        with pytest.raises(UserError, match=r"max_seq_len is 2 in the stage short. They hold examples"):
            made_up_source([30], kind="examples", random_window=random_window).check_length(2, "short")


def test_a_random_window_takes_one_sequence_from_each_row_at_any_shorter_length():
    sources = {"a": made_up_source([12], row_length=9, random_window=True)}
    plan = new_plan(stages_of((1, 6, 4, ONE), (1, 6, 8, ONE)), sources)
    assert sorted(rows_of(flat(batches(plan, sources, [0, 1])), 9)) == list(range(12))
    assert sources["a"].read([(9, 18)], 4, window_fraction=0.99).token_ids.tolist() == [14, 15, 16, 17]


@pytest.mark.parametrize("shares", [[1.0], [0.5, 0.5], [0.7, 0.2999, 0.0001], [1 / 3] * 3])
def test_a_mixture_can_be_entered_at_any_place(shares):
    whole = interleave_sources(shares, 0, 20_000)
    for source, share in enumerate(shares):
        draws = [draw for source_index, draw in whole if source_index == source]
        assert draws == list(range(len(draws))) and abs(len(draws) - 20_000 * share) <= 1
    assert all(interleave_sources(shares, start, 13) == whole[start : start + 13] for start in range(0, 19_900, 7))
    counts = [0] * len(shares)
    for position, draw in enumerate(whole[:6000]):
        assert count_draws(shares, position) == counts
        counts[draw.source_index] += 1


def test_equal_ratios_give_equal_rows_and_a_weight_of_0_gives_none():
    sources = {"a": made_up_source([31]), "b": made_up_source([17], row_length=8), "c": made_up_source([5])}
    plans = [new_plan([Stage(50, 4, {"a": a, "b": b, "c": 0})], sources) for a, b in [(7, 3), (70, 30), (0.7, 0.3)]]
    assert plans[0] == plans[1] == plans[2]
    stream = Stream(plans[0].segments, sources, 1)
    assert collections.Counter(name for name, _, _ in sequences_at(stream, 0, 50)) == {"a": 35, "b": 15}


spans = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), max_size=6)


@seeded
@given(spans, spans, st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=4))
def test_token_ranges_behave_like_lists(ours, others, stretches):
    def make(pairs):
        return TokenRanges([start for start, _ in pairs], [length for _, length in pairs])

    def listed(ranges):
        return [address for span in ranges.spans(0, ranges.num_tokens) for address in range(*span)]

    addresses = [start + offset for start, length in ours for offset in range(length)]
    assert listed(make(ours)) == addresses
    assert listed(make(ours).without(make(others))) == [each for each in addresses if each not in listed(make(others))]
    starts, ends = ([min(pair[side], len(addresses)) for pair in stretches] for side in (0, 1))
    expected = [each for start, end in stretches for each in addresses[start:end]]
    assert listed(make(ours).take(starts, ends)) == expected


@pytest.mark.parametrize("seq_len", [2, 3, 4, 5, 8, 9])
def test_a_source_says_beforehand_whether_its_sequences_have_boundaries(seq_len):
    source = made_up_source([12], target_mask_left=0)
    length = source.addresses_per_sequence(seq_len)
    samples = [source.read([(index * length, (index + 1) * length)], seq_len) for index in range(4)]
    assert source.joins_examples(seq_len) == any(sample.boundaries is not None for sample in samples)
