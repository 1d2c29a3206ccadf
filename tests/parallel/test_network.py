"""Two nodes on a network of their own: a namespace each, joined by a virtual cable."""

import ctypes
import os
import shutil
import subprocess
import uuid

import pytest

from tests.harness import Launch, assert_identical, train_rank

ADDRESSES = ("192.0.2.1", "192.0.2.2")


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@pytest.fixture
def namespaces():
    names = [f"dalsegno-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        ip(f"netns add {names[1]}")
        try:
            ip(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"needs a kernel with virtual cables: {error.stderr.decode()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def train_in_namespace(names, arguments):
    with open(f"/run/netns/{names[int(os.environ['NODE_RANK'])]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    train_rank(arguments, [])


@pytest.mark.parametrize("master_as_it_sees_itself", [ADDRESSES[0], "127.0.1.1"])
def test_nodes_meet_although_their_host_names_give_no_address_on_the_network(
    new_run, reference, namespaces, master_as_it_sees_itself
):
    def environment(rank):
        return {"MASTER_ADDR": ADDRESSES[0] if rank else master_as_it_sees_itself}

    run = new_run()
    arguments = (namespaces, [str(run.config)])
    Launch(run.root, train_in_namespace, arguments, ranks=2, nodes=2, environment=environment).expect()
    assert_identical(run, reference(ranks=2))
