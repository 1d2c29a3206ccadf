"""A command that touches a store waits out throttling, and then exits with 69."""

import sys

import pytest

from dalsegno import messages
from dalsegno.commands import cli

COMMANDS = [
    "inspect {url}",
    "report {url} --out {tmp}/report.html",
    "prepare {url}/corpus.jsonl --out {tmp}/data --tokenizer bytes --seq-len 16",
    "prepare {corpus} --out {url} --tokenizer bytes --seq-len 16",
    "generate {url} --prompt a",
    "export {url} --out {tmp}/export",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_waits_for_the_whole_timeout(command, url, gate, clock, corpus, tmp_path, monkeypatch, capsys):
    gate.fault = "OperationAborted"  # unlike a 503, obstore itself does not spend real time retrying it
    monkeypatch.setenv("DALSEGNO_STORE_TIMEOUT", "1m")
    monkeypatch.setattr(messages, "configure_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["dalsegno", *command.format(url=url, tmp=tmp_path, corpus=corpus).split()])
    with pytest.raises(SystemExit) as exited:
        cli.main()
    assert exited.value.code == 69
    assert "Gave up after 60 s." in " ".join(capsys.readouterr().err.split())
    assert sum(clock.pauses) == pytest.approx(60)
