"""The files in deploy/, each read by the program that it is for, or by the nearest one that runs without a cloud."""

import contextlib
import json
import os
import re
import shlex
import tomllib
import uuid
from unittest import mock

import pytest
import requests
import yaml
from typer.testing import CliRunner

from dalsegno.commands.cli import app
from dalsegno.launch.launcher import LaunchConfig, free_port
from llm.errors import EXIT_REFUSED, EXIT_STOPPED
from tests.deploy.tools import DEPLOY, ROOT, run, server, tool, wait_until


def launch_of(command):
    """The overrides, launcher's config and grace that a command gives on a node with 8 GPUs. Nothing is started."""
    assert command[0] == "dalsegno"
    with (
        mock.patch("dalsegno.launch.launcher.launch", return_value=0) as launch,
        mock.patch("dalsegno.launch.supervisor.supervise") as supervise,
        mock.patch("dalsegno.messages.configure_logging"),
        mock.patch("dalsegno.commands.training.default_nproc", return_value=8),
    ):
        result = CliRunner().invoke(app, command[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return (launch.call_args or supervise.call_args).args[:3]


def manifest(name):
    return yaml.safe_load((DEPLOY / f"kubernetes-{name}.yaml").read_text())


def job_spec(name):
    spec = manifest(name)["spec"]
    return spec if name == "job" else spec["replicatedJobs"][0]["template"]["spec"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("job", LaunchConfig(8)), ("jobset", LaunchConfig(8, 4, 3, "dalsegno-node-0-0.dalsegno", 29500))],
)
def test_a_manifest_fits_our_options_and_exit_codes(name, expected):
    job = job_spec(name)
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    _, config, grace = launch_of(
        [word.replace("$(NODE_INDEX)", "3") for word in container["command"] + container["args"]]
    )
    assert config == expected
    assert config.nodes == job.get("completions", 1) == job.get("parallelism", 1)
    assert grace < pod["terminationGracePeriodSeconds"]
    rules = [rule for rule in job["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {EXIT_REFUSED: "FailJob", EXIT_STOPPED: "Ignore"}


@pytest.fixture
def create_job(tmp_path):
    """A function that sends a Job's spec to a real API server, which has no nodes, and returns the response."""
    programs = tool("conda/bin/kube-apiserver").parent
    etcd_url = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    token = uuid.uuid4().hex
    (tmp_path / "tokens.csv").write_text(f"{token},test,1,system:masters\n")
    run(programs / "openssl", "genrsa", "-out", tmp_path / "accounts.key", "2048")
    etcd = [
        programs / "etcd",
        f"--data-dir={tmp_path}/etcd",
        f"--listen-client-urls={etcd_url}",
        f"--advertise-client-urls={etcd_url}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    ]
    api_server = [
        programs / "kube-apiserver",
        f"--etcd-servers={etcd_url}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={port}",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tmp_path}/tokens.csv",
        "--service-account-issuer=test",
        f"--service-account-key-file={tmp_path}/accounts.key",
        f"--service-account-signing-key-file={tmp_path}/accounts.key",
    ]
    session = requests.Session()
    session.trust_env = False
    session.verify = str(tmp_path / "apiserver.crt")
    session.headers["Authorization"] = f"Bearer {token}"
    url = f"https://127.0.0.1:{port}"

    def is_ready():
        with contextlib.suppress(OSError):
            return session.get(f"{url}/api/v1/namespaces/default", timeout=30).ok

    def create(job):
        options = {"dryRun": "All", "fieldValidation": "Strict"}
        return session.post(f"{url}/apis/batch/v1/namespaces/default/jobs", params=options, json=job)

    with server(etcd, tmp_path / "etcd.log"), server(api_server, tmp_path / "api-server.log"):
        wait_until(is_ready, tmp_path)
        yield create


@pytest.mark.slow
def test_an_api_server_accepts_the_job_and_the_jobsets_job(create_job):
    for name in ("job", "jobset"):
        job = manifest("job") | {"spec": job_spec(name)}
        response = create_job(job)
        assert response.status_code == 201, response.text
        assert "Warning" not in response.headers
    job["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"  # which a failure policy does not allow
    assert create_job(job).status_code == 422


# The model drops the fields that it does not know, so a valid manifest comes back whole.
READ_JOBSET = """
import json, sys
from kubeflow_trainer_api.models import JobsetV1alpha2JobSetSpec
for line in sys.stdin:
    print(JobsetV1alpha2JobSetSpec.from_dict(json.loads(line)).to_json())
"""


@pytest.mark.slow
def test_the_jobset_fits_its_published_schema():
    spec = manifest("jobset")["spec"]
    misspelled = spec | {"failurPolicy": {}}
    lines = f"{json.dumps(spec)}\n{json.dumps(misspelled)}"
    output = run(tool("python/bin/python"), "-c", READ_JOBSET, input=lines)
    assert [json.loads(line) for line in output.splitlines()] == [spec, spec]


READ_SKYPILOT_TASK = """
import json, sys
sys.addaudithook(lambda event, _: sys.exit(event) if event in ("socket.connect", "socket.getaddrinfo") else None)
import sky, yaml
config = yaml.safe_load(open(sys.argv[1]))
task = sky.Task.from_yaml_config(config, env_overrides=[("DATA", "s3://b/data"), ("SAVE_FOLDER", "s3://b/run")])
(resources,) = task.resources
print(json.dumps({"spot": resources.use_spot, "recovery": resources.job_recovery, "envs": task.envs, "run": task.run}))
"""


@pytest.mark.slow
def test_skypilot_reads_its_file_and_the_command_is_ours(tmp_path):
    offline = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    output = run(tool("python/bin/python"), "-c", READ_SKYPILOT_TASK, DEPLOY / "skypilot.yaml", env=offline, cwd=ROOT)
    task = json.loads(output.splitlines()[-1])
    assert task["spot"]
    assert task["recovery"]["recover_on_exit_codes"] == [EXIT_STOPPED]
    assert task["recovery"]["max_restarts_on_errors"] == 3

    # Run its shell commands, with a `dalsegno` that prints its arguments.
    programs = tmp_path / "dalsegno-env/bin"
    programs.mkdir(parents=True)
    (programs / "activate").write_text(f"PATH={programs}:$PATH")
    (programs / "dalsegno").write_text('#!/bin/sh\nprintf "%s\\n" dalsegno "$@"')
    (programs / "dalsegno").chmod(0o755)
    node = {"SKYPILOT_NUM_NODES": "2", "SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "127.0.0.1\n127.0.0.2"}
    command = run("bash", "-ec", task["run"], env=offline | task["envs"] | node).splitlines()
    arguments, config, _ = launch_of([*command, "spot_notice_url=http://127.0.0.1:1"])
    assert "spot_notice=aws" in arguments
    assert config == LaunchConfig(8, 2, 1, "127.0.0.1", 29500)


@pytest.mark.slow
def test_linters_accept_the_batch_script_and_the_dockerfile():
    run(tool("conda/bin/shellcheck"), DEPLOY / "slurm.sbatch")
    assert run(tool("npm/node_modules/.bin/dockerfile-utils"), "lint", DEPLOY / "Dockerfile") == ""


def test_the_dockerfile_copies_all_that_the_install_reads():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = {name for line in re.findall(r"^COPY (.*)", text, re.MULTILINE) for name in shlex.split(line)[:-1]}
    assert [name for name in copied if not (ROOT / name).exists()] == []

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    needed = {"pyproject.toml", project["project"]["readme"], *wheel["packages"], *wheel["force-include"]}
    needed |= set(re.findall(r"--(?:constraints|overrides) (\S+)", text))
    assert needed <= copied
    (entry_point,) = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    assert entry_point in project["project"]["scripts"]
