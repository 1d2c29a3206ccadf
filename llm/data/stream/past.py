"""What a checkpoint says about the data that was trained on, and whether today's sources still hold that data."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llm.data.stream.order import draws_by_source
from llm.data.stream.plan import Segment, Skip, SourceShare, StreamPlan, segment_lengths
from llm.data.stream.planner import EMPTY_PLAN, plan_stream
from llm.data.stream.source import Source, sequences_per_epoch
from llm.schedule import Stage

State = Mapping[str, Any]  # a checkpoint's state.json


class TrainedSource(NamedTuple):
    """A source that has been drawn from."""

    name: str
    first_step: int  # as the log numbers steps
    num_shards: int | None  # when it was last drawn from; release 1 did not record it
    fingerprint: str  # of those shards
    draws: list[tuple[int, int]]  # for each segment, its sequence length and the number of sequences drawn

    def num_rows_in(self, source: Source) -> int | None:
        """How many of the source's rows it had then. None if the source does not start with them."""
        if self.num_shards is None:
            earlier = source.as_it_was(self.fingerprint)
            return None if earlier is None else earlier.num_rows
        if not source.split.has_fingerprint(self.fingerprint, self.num_shards):
            return None
        return int(source.split.shard_rows[: self.num_shards].sum())


def trained_sources(state: State) -> list[TrainedSource]:
    """The sources that a checkpoint's run has drawn from, also for batches that were then skipped."""
    if "stream" not in state:
        return [TrainedSource(name, 1, None, fingerprint, []) for name, (fingerprint, _) in state["data"].items()]
    plan = StreamPlan.from_json(state["stream"])
    trained: dict[str, TrainedSource] = {}
    for segment, length in segment_lengths(plan.segments, state["position"]):
        counts = draws_by_source(segment, length)
        for share in segment.sources:
            if counts[share.name] == 0:
                continue
            earlier = trained.get(share.name)
            first_step = earlier.first_step if earlier else plan.step_at(segment.position) + 1
            draws = [*(earlier.draws if earlier else []), (segment.seq_len, counts[share.name])]
            trained[share.name] = TrainedSource(share.name, first_step, share.num_shards, share.fingerprint, draws)
    return list(trained.values())


def changed_sources(state: State, sources: Mapping[str, Source]) -> list[str]:
    """Say for each source that was trained on and has changed since, other than by growing, what is wrong."""
    problems = []
    for trained in trained_sources(state):
        subject = f"the source {trained.name}, trained on from step {trained.first_step},"
        if trained.name not in sources:
            new_names = [name for name, source in sources.items() if trained.num_rows_in(source) is not None]
            if new_names:
                problem = f"{subject} is now called {new_names[0]}. Its cursor goes by name, so call it {trained.name}"
            else:
                problem = (
                    f"{subject} is missing. Keep it in data.sources under that name, with weight 0 if it is done with"
                )
            if trained.name == "main":
                problem += " (a lone data.path is called main)"
            problems.append(problem)
        elif trained.num_rows_in(sources[trained.name]) is None:
            problems.append(
                f"{subject} has other content. To add data to a run, grow a prepared set with "
                "`dalsegno prepare MORE --out SET --append`, or add a source in a later stage"
            )
    return problems


def describe_rereads(state: State, sources: Mapping[str, Source], plan: StreamPlan, total_steps: int) -> list[str]:
    """For a run that starts anew from a checkpoint's weights: say which of its rows those weights have seen.

    The counts are exact under the same seed, name and length, since both runs then start with the same order.
    """
    _, end_position = plan.span_at(total_steps - 1)
    to_read = {each.name: each for each in trained_sources({"stream": plan.to_json(), "position": end_position})}
    sentences = []
    for trained in trained_sources(state):
        for name, upcoming in to_read.items():
            source = sources[name]
            if trained.num_rows_in(source) is None:
                continue
            draws = trained.draws or [(state["config"]["max_seq_len"], state["position"])]
            num_rows = min(_rows_in(draws, source), _rows_in(upcoming.draws, source))
            sentences.append(
                f"The source {name} is read from its start, though these weights were trained on it: up to "
                f"{num_rows:,} of its {source.split.rows:,} rows are read again."
            )
    return sentences


def _rows_in(draws: Sequence[tuple[int, int]], source: Source) -> int:
    num_addresses = sum(count * source.addresses_per_sequence(seq_len) for seq_len, count in draws)
    return min(-(-num_addresses // source.row_length), source.split.rows)


def continue_plan(
    state: State | None,
    stages: Sequence[Stage],
    sources: Mapping[str, Source],
    skips: Sequence[Skip],
    release_1_ranges: Sequence[tuple[int, int]],
) -> StreamPlan:
    """Plan the stream from a checkpoint on, or without one from step 0."""
    past = EMPTY_PLAN
    if state is not None:
        past = stored_plan(state, sources, release_1_ranges)
    elif release_1_ranges:
        past = release_1_plan(stages[0], sources, release_1_ranges)
    release_1_skips = [Skip(start, end, past.segments[:1]) for start, end in release_1_ranges]
    step = state["step"] if state else 0
    position = state["position"] if state else 0
    return plan_stream(past, step, position, stages, sources, [*release_1_skips, *skips])


def stored_plan(state: State, sources: Mapping[str, Source], skipped_ranges: Sequence[tuple[int, int]]) -> StreamPlan:
    """The plan of a checkpoint. Release 1 stored none, so its plan is worked out from its config and its rollbacks."""
    if "stream" in state:
        return StreamPlan.from_json(state["stream"])
    config = state["config"]
    weights = {name: weight for name, (_, weight) in state["data"].items()}
    stage = Stage(config["global_train_batch_size"], config["max_seq_len"], weights)
    # Any that is not found is refused by `changed_sources`.
    sources = {name: sources[name].as_it_was(state["data"][name][0]) or sources[name] for name in weights}
    plan = release_1_plan(stage, sources, skipped_ranges)
    if state["step"] == 0 or plan.span_at(state["step"] - 1)[1] == state["position"]:
        return plan
    # A branch, whose parent had skipped batches. Release 1 kept no record of them.
    return release_1_plan(stage, sources, skipped_ranges, state["step"], state["position"])


def release_1_plan(
    stage: Stage,
    sources: Mapping[str, Source],
    skipped_ranges: Sequence[tuple[int, int]],
    step: int = 0,
    position: int = 0,
) -> StreamPlan:
    """The plan of a run of release 1, from `step` on. It has one segment, whose shares are rounded as they were."""
    sequence_weights = {}
    for name in stage.mixture:
        num_tokens = sources[name].tokens_per_pass(stage.seq_len)
        token_weight = stage.weights[name] or num_tokens
        sequence_weights[name] = token_weight * sources[name].num_sequences(stage.seq_len) / num_tokens
    total_weight = sum(sequence_weights.values())
    shares = tuple(
        SourceShare(name, weight / total_weight, sources[name].num_shards, sources[name].fingerprint)
        for name, weight in sequence_weights.items()
    )
    segments = (Segment(0, stage.seq_len, shares, sequences_per_epoch(sources, stage), order_version=1),)
    skips = [Skip(start, end, segments) for start, end in skipped_ranges]
    return plan_stream(StreamPlan(segments, strides=(), skips=()), step, position, [stage], sources, skips)
