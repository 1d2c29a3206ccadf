"""Seeded properties of whole runs: random shards, stages, edits to the future, growth and rollbacks."""

import collections
import dataclasses
import json
import random

import pytest

from llm.data.stream.order import Stream
from llm.data.stream.past import changed_sources, continue_plan, describe_rereads, release_1_plan
from llm.data.stream.plan import StreamPlan
from llm.errors import UserError
from llm.schedule import Stage
from tests.data.streams import batches, flat, made_up_source, new_plan, resumed_plan, sequences_at, stages_of

NAMES = "abc"


class World:
    """Random sources and stages."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.config = {
            "shuffle": self.rng.random() < 0.85,
            "num_canonical_nodes": self.rng.choice([1, 2, 3, 16]),
            "shuffle_block_size": self.rng.choice([2, 3, 8, 1000]),
        }
        self.row_lengths = {name: self.rng.choice([4, 8]) for name in NAMES}
        self.shards = {name: self.new_shards() for name in NAMES}

    def new_shards(self):
        return [self.rng.randint(1, 25) for _ in range(self.rng.randint(1, 4))]

    def sources(self):
        return {name: made_up_source(self.shards[name], self.row_lengths[name], **self.config) for name in NAMES}

    def stages(self, start_step=0):
        stages = []
        for _ in range(self.rng.randint(1, 4)):
            weights = {name: self.rng.choice([0, 0.01, 1, 3, 7]) for name in NAMES}
            weights[self.rng.choice(NAMES)] = 2
            seq_len = self.rng.choice([2, 3, 4, 4, 8, 12, 16])
            stages.append(Stage(self.rng.choice([2, 4, 6]), seq_len, weights, start_step=start_step))
            start_step += self.rng.randint(1, 6)
        return stages

    def edited(self, stages, step):
        """The same stages up to `step`, and others from then or a little later."""
        step += self.rng.randint(0, 3)
        return [stage for stage in stages if stage.start_step < step] + self.stages(step)


def tokens_by_pass(sequences):
    tokens = collections.defaultdict(list)
    for name, pass_index, addresses in sequences:
        tokens[name, pass_index] += addresses
    return tokens


def assert_passes_are_whole(sequences, sources, ruled_out=()):
    """Check that passes follow one another, and that each holds every token once, with those that were ruled out."""
    tokens = tokens_by_pass([*sequences, *ruled_out])
    for name, source in sources.items():
        order = [pass_index for each, pass_index, _ in sequences if each == name]
        assert order == sorted(order)
        for pass_index in range(max(order, default=-1) + 1):
            addresses = tokens[name, pass_index]
            assert len(set(addresses)) == len(addresses)
            if pass_index < order[-1]:
                assert sorted(addresses) == list(range(source.num_tokens))


@pytest.mark.parametrize("seed", range(30))
def test_each_token_is_read_once_in_each_pass_whatever_is_edited_ahead(seed):
    world = World(seed)
    sources = world.sources()
    stages = world.stages()
    plan = new_plan(stages, sources)
    seen = []
    for _ in range(4):
        seen += batches(plan, sources, range(len(seen), len(seen) + world.rng.randint(1, 10)))
        stages = world.edited(stages, len(seen))
        plan = resumed_plan(StreamPlan.from_json(json.loads(json.dumps(plan.to_json()))), len(seen), stages, sources)
    assert_passes_are_whole(flat(seen), sources)

    # The edited run is the run that planned it all, and each of its steps can be computed alone.
    assert plan == new_plan(stages, sources)
    for step in world.rng.sample(range(len(seen)), 4):
        assert batches(plan, sources, [step]) == [seen[step]]
    for step, batch in enumerate(seen):
        stage = [stage for stage in stages if stage.start_step <= step][-1]
        assert len(batch) == stage.global_batch_size
        assert all(stage.weights[name] and 0 < len(addresses) <= stage.seq_len for name, _, addresses in batch)


@pytest.mark.parametrize("seed", range(20))
def test_a_source_that_grew_is_read_to_its_new_end_before_any_token_is_read_again(seed):
    world = World(seed)
    sources = world.sources()
    stages = world.stages()
    plan = new_plan(stages, sources)
    seen = []
    times_read = {name: collections.Counter() for name in NAMES}
    for _ in range(5):
        for batch in batches(plan, sources, range(len(seen), len(seen) + world.rng.randint(1, 10))):
            seen.append(batch)
            for name, _, addresses in batch:
                if any(times_read[name][address] for address in addresses):
                    assert all(times_read[name][address] for address in range(sources[name].num_tokens))
                times_read[name].update(addresses)
        world.shards[world.rng.choice(NAMES)] += world.new_shards()
        sources = world.sources()
        stages = world.edited(stages, len(seen))
        plan = resumed_plan(plan, len(seen), stages, sources)

    assert batches(plan, sources, range(len(seen))) == seen
    tokens = tokens_by_pass(flat(seen))
    for (name, pass_index), addresses in tokens.items():
        assert len(set(addresses)) == len(addresses)
        if (name, pass_index + 1) in tokens:
            assert sorted(addresses) == list(range(len(addresses)))


@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_rollbacks_keep_out_exactly_the_tokens_that_they_ruled_out(seed, edits):
    world = World(seed)
    sources = world.sources()
    stages = world.stages()
    plan = new_plan(stages, sources)
    skips = []
    ruled_out = []
    checkpoint = 0
    for _ in range(3):
        onset = checkpoint + world.rng.randint(0, 6)
        start = plan.span_at(onset)[0]
        end = plan.span_at(onset + world.rng.randint(0, 4))[1] + world.rng.choice([0, 3, 8])
        stream = Stream(plan.segments, sources, 1)
        ruled_out += [sequences_at(stream, position, position + 1)[0] for position in range(start, end)]
        skips.append(plan.skip(start, end))

        checkpoint = world.rng.randint(checkpoint, onset)
        before = batches(plan, sources, range(onset))
        if edits:
            stages = world.edited(stages, checkpoint)
        plan = resumed_plan(plan, checkpoint, stages, sources, skips)
        same_steps = checkpoint if edits else onset
        assert batches(plan, sources, range(same_steps)) == before[:same_steps]
        for step in range(checkpoint, checkpoint + 12):  # a kill and a resume change nothing
            resumed = resumed_plan(plan, step, stages, sources, skips)
            assert (resumed.segments, resumed.strides) == (plan.segments, plan.strides)

    # A range may hold an earlier rollback's, so a token may have been ruled out twice.
    ruled_out = [(*key, set(addresses)) for key, addresses in tokens_by_pass(ruled_out).items()]
    assert_passes_are_whole(flat(batches(plan, sources, range(checkpoint + 40))), sources, ruled_out)


@pytest.mark.parametrize("seed", range(10))
def test_a_run_of_release_1_keeps_its_order_and_can_gain_stages(seed):
    world = World(seed)
    sources = world.sources()
    stage = Stage(6, 4, {"b": 0.7, "a": 0.3})
    step = world.rng.randint(2, 30)
    expected = batches(release_1_plan(stage, sources, [(6, 18)]), sources, range(step + 10))
    state = {
        "step": step,
        "position": 6 * step + 12,
        "config": {"global_train_batch_size": 6, "max_seq_len": 4},
        "data": {name: [sources[name].split.fingerprint, weight] for name, weight in stage.weights.items()},
    }
    stages = [dataclasses.replace(stage, weights={"a": 30, "b": 70, "c": 0}), *world.stages(step + 10)]
    plan = continue_plan(state, stages, sources, [], [(6, 18)])
    seen = batches(plan, sources, range(step + 50))
    assert seen[: step + 10] == expected
    assert_passes_are_whole(flat(seen), sources, sequences_at(Stream(plan.segments, sources, 1), 6, 18))

    # Release 1 left a branch no record of what its parent had skipped.
    plan = continue_plan(state, stages, sources, [], [])
    assert batches(plan, sources, range(step, step + 10)) == expected[step:]
    with pytest.raises(UserError, match="Ask the run that it was branched from"):
        plan.span_at(0)


def test_a_boundary_changes_no_row_of_a_source_for_which_it_changes_nothing():
    sources = {"a": made_up_source([20, 30]), "b": made_up_source([40])}
    both = {"a": 7, "b": 3}
    plain = new_plan([Stage(4, 4, both)], sources)
    ramp = new_plan(stages_of((4, 2, 4, both), (3, 4, 4, {"a": 70, "b": 30}), (1, 8, 4, both)), sources)
    assert len(ramp.segments) == 1
    assert flat(batches(ramp, sources, range(17))) == flat(batches(plain, sources, range(25)))

    detour = new_plan(stages_of((3, 4, 4, both), (2, 4, 8, {"a": 0, "b": 1}), (1, 4, 4, {"a": 1, "b": 1})), sources)
    of_a = [[each for each in flat(batches(plan, sources, range(50))) if each[0] == "a"] for plan in (plain, detour)]
    assert of_a[0][:90] == of_a[1][:90]
    assert detour.epochs_at(12) == 12 / 90 and detour.epochs_at(20) == 12 / 90 + 8 / 20


def state_at(plan, step):
    return {"step": step, "position": plan.span_at(step - 1)[1], "stream": plan.to_json()}


def test_a_source_may_change_until_it_is_drawn_from_and_then_only_grow():
    sources = {"a": made_up_source([20, 30]), "b": made_up_source([40]), "c": made_up_source([40])}
    stages = stages_of((3, 4, 4, {"a": 1, "b": 0, "c": 1e-6}), (1, 4, 4, {"a": 1, "b": 1, "c": 0}))
    plan = new_plan(stages, sources)
    replaced = sources | {"b": made_up_source([7], content="y"), "c": made_up_source([9], content="y")}
    assert changed_sources(state_at(plan, 3), replaced) == []
    assert resumed_plan(plan, 3, stages, replaced).segments[1] == new_plan(stages, replaced).segments[1]
    (problem,) = changed_sources(state_at(plan, 4), replaced)
    assert problem.startswith("the source b, trained on from step 4, has other content")
    assert changed_sources(state_at(plan, 4), sources | {"a": made_up_source([20, 30, 5])}) == []
    assert "other content" in changed_sources(state_at(plan, 4), sources | {"a": made_up_source([20])})[0]
    assert "is missing" in changed_sources(state_at(plan, 4), {"b": sources["b"]})[0]


def test_a_source_that_caused_a_rollback_can_be_replaced():
    sources = {"a": made_up_source([20, 30]), "b": made_up_source([40])}
    stages = stages_of((3, 4, 4, {"a": 1, "b": 0}), (1, 4, 4, {"a": 1, "b": 1}))
    plan = new_plan(stages, sources)
    ruled_out = [each for each in flat(batches(plan, sources, [3, 4])) if each[0] == "a"]
    sources["b"] = made_up_source([3, 4], content="y")
    plan = resumed_plan(plan, 2, stages, sources, [plan.skip(12, 20)])
    assert_passes_are_whole(flat(batches(plan, sources, range(40))), sources, ruled_out)


def test_a_new_start_counts_the_rows_that_it_reads_again():
    sources = {"a": made_up_source([20, 30]), "b": made_up_source([40], content="y")}
    old = new_plan([Stage(4, 4, {"a": 1, "b": 0})], sources)
    new = new_plan([Stage(4, 4, {"a": 1, "b": 1})], sources)
    again = set(flat(batches(old, sources, range(5)))) & set(flat(batches(new, sources, range(7))))
    (sentence,) = describe_rereads(state_at(old, 5), sources, new, total_steps=7)
    assert len(again) == 14 and "source a" in sentence and "up to 14 of its 50 rows" in sentence


def test_the_stored_plan_does_not_grow_with_steps_or_resumes():
    sources = {"a": made_up_source([20, 30])}
    stages = stages_of((3, 4, 4, {"a": 1}), (1, 4, 8, {"a": 1}))
    plan = first = new_plan(stages, sources)
    for step in (1, 3, 10, 10**6):
        plan = resumed_plan(plan, step, stages, sources)
    assert plan == first
    with pytest.raises(UserError, match="Upgrade dalsegno"):
        StreamPlan.from_json(json.loads(json.dumps(plan.to_json()).replace('"order_version": 2', '"order_version": 3')))
