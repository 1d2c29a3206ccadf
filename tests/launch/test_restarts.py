"""The launcher's restarts and its rendezvous, with scripted ranks in place of training."""

import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError

from dalsegno.launch import launcher, rendezvous, supervisor, torchrun
from dalsegno.launch.notes import NoteWriter
from dalsegno.launch.restarts import Outcome, RestartPolicy
from llm.errors import Unavailable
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
        (True, [[Outcome(1), Outcome(69)], [Outcome(69, 3)], [Outcome(1), Outcome(69)]], [RESTART] * 3),
        (
            True,
            [[Outcome(1, 5), Outcome(69, 5)], [Outcome(69, 3)], [Outcome(1, 5), Outcome(69, 5)]],
            [RESTART, RESTART, 1],
        ),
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
    cluster.start("b", last_call=5)  # long enough for the host to join too, should b be first
    cluster.wait_until(lambda: cluster.num_starts("b"))
    assert cluster.started("b", 0)["WORLD_SIZE"] == "2"

    os.kill(cluster.nodes["host"].pid, signal.SIGTERM)
    assert cluster.code("host") == 75
    assert cluster.started("b", 1)["WORLD_SIZE"] == "1"  # it shares the host's address, so it takes the host's place
    cluster.end("b", 1, code=0)
    assert cluster.code("b") == 0


def test_a_node_that_wakes_up_between_two_others_farewells_does_not_split_them(monkeypatch):
    store = dist.HashStore()
    first, second, sleeper = (rendezvous.Round(None, store, rank) for rank in range(3))
    monkeypatch.setattr(rendezvous, "live_node_ranks", lambda handler: {0, 1})
    store.append("farewells", '[1, "second"]\n')
    assert first.part("first", give_up=lambda: False) == ["first", "second"]
    assert sleeper.part("sleeper", give_up=lambda: False) is None
    assert second.part("second", give_up=lambda: False) == ["first", "second"]


@pytest.mark.parametrize(("max_nodes", "is_taken_in"), [(1, False), (2, True)])
def test_a_waiting_node_stops_the_ranks_only_if_there_is_a_place_for_it(monkeypatch, max_nodes, is_taken_in):
    monkeypatch.setattr(rendezvous, "live_node_ranks", lambda handler: {0})
    handler = SimpleNamespace(settings=SimpleNamespace(max_nodes=max_nodes), num_nodes_waiting=lambda: 1)
    this_round = rendezvous.Round(handler, dist.HashStore(), 0)
    this_round.greet("hello")
    assert this_round._fetch_news() == rendezvous.News(node_is_waiting=is_taken_in)


@pytest.fixture
def node(monkeypatch):
    """A node of a job with two or three, which has no connection."""
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # so that it is unset again afterwards
    config = launcher.LaunchConfig(1, 3, 0, "127.0.0.1", 1)
    policy = RestartPolicy(max_restarts=0, is_elastic=True)
    return supervisor._Node(SimpleNamespace(was_signalled=False), config, policy, supervisor.Supervision(0, 2, 300, 1))


@pytest.mark.parametrize(("are_hosts", "will_do"), [([False, True], True), ([False] * 3, False), ([True], False)])
def test_a_round_needs_the_host_and_enough_nodes(node, are_hosts, will_do):
    new_round = rendezvous.Round(None, None, 0)
    new_round.greetings = {rank: node._greeting() | {"is_host": is_host} for rank, is_host in enumerate(are_hosts)}
    assert node._will_do(new_round) == will_do


def test_a_node_that_never_had_a_place_ends_with_the_jobs_code(node):
    node.rendezvous._store = dist.HashStore()
    node.rendezvous._store.set("exit-code", "75")
    node.rendezvous._handler = Mock(next_rendezvous=Mock(side_effect=[RendezvousGracefulExitError, AssertionError]))
    assert node.run() == 75


def test_a_rank_that_cannot_be_killed_ends_its_launcher():
    stuck = Mock(wait=Mock(side_effect=subprocess.TimeoutExpired("rank", 120)))
    other = Mock()
    with pytest.raises(Unavailable, match=r"Rank 8 is still there .* after SIGKILL"):
        launcher._kill([launcher._RankProcess(8, stuck, None), launcher._RankProcess(9, other, None)])
    other.kill.assert_called_once()


def test_under_torchrun_only_failed_start_ups_in_a_row_end_the_job(tmp_path):
    def restart_after(code, step=None):
        notes = NoteWriter(tmp_path, 0)
        notes.begin_step(step)
        notes.end(code, is_final=False)
        torchrun.check_restart(tmp_path, 0)

    restart_after(1)
    restart_after(75, step=3)
    restart_after(1)
    with pytest.raises(torchrun.NotRestarted, match="during start-up for the second time"):
        restart_after(1)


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
