"""The launcher's restarts and its rendezvous, with scripted ranks in place of training."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from dalsegno.launch.restarts import Outcome, RestartPolicy
from llm.parallel.store import agree_on_prefix
from tests.harness import Launch, command, train_rank
from tests.hooks import At, crash
from tests.launch.nodes import Cluster

RESTART = None


@pytest.fixture
def new_cluster(tmp_path):
    clusters = []

    def make(*arguments):
        clusters.append(Cluster(tmp_path, *arguments))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.close()


@pytest.mark.parametrize(
    ("is_elastic", "rounds", "decisions"),
    [
        (False, [[Outcome(1, 3), Outcome(69, 3)], [Outcome(0), Outcome(0)]], [RESTART, 0]),
        (False, [[Outcome(69), Outcome(2, is_final=True)]], [2]),
        (False, [[Outcome(-9, 3), Outcome(69, 3)], [Outcome(69, 4), Outcome(-9, 3)]], [RESTART, 1]),
        (False, [[Outcome(69, step), Outcome(69, step)] for step in (3, 4, 5)], [RESTART, RESTART, 69]),
        (False, [[Outcome(1), Outcome(69)]] * 2, [RESTART, 1]),
        (False, [[Outcome(-9), Outcome(69)]] * 3, [RESTART, RESTART, 1]),
        (False, [[Outcome(69, 3)]] * 3, [RESTART, RESTART, 69]),
        (False, [[Outcome(75, 3, node_is_leaving=True), Outcome(75, 3)]], [75]),
        (True, [[Outcome(69, 3)]] * 3, [RESTART] * 3),
        (True, [[Outcome(75, 3, node_is_leaving=True), Outcome(75, 3)]], [RESTART]),
        (True, [[Outcome(75, 3, stopped_for_new_node=True), Outcome(75, 3)]], [RESTART]),
        (True, [[Outcome(75, 3, is_final=True, stopped_for_new_node=True), Outcome(75, 3)]], [75]),
        (True, [[Outcome(75, 3), Outcome(75, 3)]], [75]),
        (True, [[Outcome(0)]], [0]),
    ],
)
def test_what_follows_each_round_of_two_nodes(is_elastic, rounds, decisions):
    policy = RestartPolicy(max_restarts=2, is_elastic=is_elastic)
    assert [policy.decide(outcomes, num_nodes=2).exit_code for outcomes in rounds] == decisions


def test_one_node_restarts_after_a_kill_and_a_freeze_but_not_after_a_second_crash_in_one_step(new_cluster):
    cluster = new_cluster(1, 1, 10)
    cluster.end("a", 0, code=-signal.SIGKILL, step=3)
    cluster.end("a", 1, code=-signal.SIGSTOP, step=4)
    cluster.end("a", 2, code=1, step=7)
    cluster.end("a", 3, code=1, step=7)
    cluster.start("a")
    assert (cluster.code("a"), cluster.num_starts("a")) == (1, 4)
    assert "killed by SIGKILL" in cluster.output and "frozen for longer than step_timeout" in cluster.output
    assert "restart 3 of 10" in cluster.output and "in step 7 for the second time running" in cluster.output
    assert len({cluster.started("a", start)["DALSEGNO_START_TIME"] for start in range(4)}) == 1


def test_one_nodes_crash_restarts_all_and_its_user_error_ends_all(new_cluster):
    cluster = new_cluster(2, 2, 5)
    cluster.start("host", node_rank=1)
    cluster.start("other", node_rank=0)
    assert [cluster.started(name, 0)["RANK"] for name in ("other", "host")] == ["0", "1"]
    cluster.end("other", 0, code=1, step=3)  # the host's rank hangs on, as under NCCL
    assert cluster.started("host", 1)["MASTER_PORT"] == cluster.started("other", 1)["MASTER_PORT"]
    cluster.end("other", 1, code=2, is_final=True)
    assert [cluster.code(name) for name in ("host", "other")] == [2, 2]
    assert cluster.num_starts("host") == 2


@pytest.mark.slow
def test_nodes_arrive_leave_and_outlive_the_host(new_cluster):
    cluster = new_cluster(1, 2, 0)
    cluster.start("host", last_call=1)
    assert cluster.started("host", 0)["WORLD_SIZE"] == "1"
    cluster.start("b", last_call=1)
    cluster.wait_until(lambda: cluster.num_starts("b"))
    assert cluster.started("b", 0)["WORLD_SIZE"] == "2"

    os.kill(cluster.nodes["host"].pid, signal.SIGTERM)
    assert cluster.code("host") == 75
    assert cluster.started("b", 1)["WORLD_SIZE"] == "1"  # it shares the host's address, so it takes the host's place
    cluster.end("b", 1, code=0)
    assert cluster.code("b") == 0


def test_ranks_agree_on_a_new_prefix_in_a_store_that_dead_ranks_have_used():
    store = dist.HashStore()
    store.append("dalsegno/callers", "a-rank-that-died ")
    together = threading.Barrier(3)

    def agree(rank):
        together.wait()
        return agree_on_prefix(store, rank, 3)

    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(agree, range(3))) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_under_torchrun_a_user_error_and_a_recurring_crash_are_not_trained_again(new_run, tmp_path):
    def launch(run, agent, *overrides, hooks=()):
        variables = {"TORCHELASTIC_ERROR_FILE": str(tmp_path / agent / "attempt_0/0/error.json")}
        arguments = ([str(run.config), *overrides], list(hooks))
        ranks = Launch(run.root, train_rank, arguments, environment=lambda rank: variables)
        return ranks.codes()[0], ranks.output

    run = new_run()
    assert launch(run, "first", "sed=1")[0] == 2
    code, output = launch(run, "first")
    assert code == 2 and "a restart cannot mend" in output and not run.folder.exists()

    for _ in range(2):
        code, output = launch(run, "second", hooks=[At(3, crash)])
        assert code == 1 and "planted" in output
    code, output = launch(run, "second")
    assert code == 1 and "in step 3 for the second time running" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--nodes", "3:2"], "the fewest and the most"),
        (["--nodes", "two"], "the fewest and the most"),
        (["--nodes", "1:2"], "need --master-addr"),
        (["--max-restarts", "1", "save_folder=null"], "need a save_folder"),
    ],
)
def test_a_mistake_in_the_options_is_refused(options, message, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    assert message in command("train", "tiny", *options, code=2).stderr
