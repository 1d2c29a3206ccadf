import re

import pytest

from tests.docs.tutorial import PAGE, STEP, Shell


def number_after(label, text):
    match = re.search(rf"{label} (\d[\d.]*\d|\d)", text)
    assert match, f"no `{label} NUMBER` in:\n{text}"
    return float(match[1])


def check_transcript(outputs):
    """The key lines of the tutorial's output, given for each block of commands."""
    _, prepared, _, _, preempted, resumed, compared, scored, exported, generated = outputs

    assert "vocab size: 1,024" in prepared and "skipped records: 0" in prepared

    # The signal is sent as step 60 begins, and a thread receives it. The job stops after the step in which it has.
    stopped_at = number_after("Stopped by a signal after step", preempted)
    assert 60 <= stopped_at < 100
    assert preempted.endswith("exit code 75\n")

    assert number_after("Resuming from the checkpoint of step", resumed) == stopped_at
    assert f"step {stopped_at + 1:.0f}/100" in resumed and "step 1/100" not in resumed
    assert "Finished at step 100" in resumed
    assert compared.endswith("cmp exited with 0\n")

    first_loss = number_after("step 0  validation: loss", preempted)
    last_loss = number_after("step 100  validation: loss", resumed)
    assert last_loss < first_loss - 2
    assert abs(number_after("loss:", scored) - last_loss) < 2e-4  # both are printed with four decimals

    assert "format: transformers" in exported and "class: Qwen3ForCausalLM" in exported
    assert re.search(r"^When a class is\s*\S", generated, re.MULTILINE)


@pytest.mark.slow
def test_the_tutorials_commands_work(tmp_path):
    shell = Shell(tmp_path)
    check_transcript([shell.run(step["commands"]) for step in STEP.finditer(PAGE.read_text())])
    assert (shell.folder / "runs/manual/report.html").is_file()


def test_the_page_shows_the_same_key_lines():
    check_transcript([step["output"] for step in STEP.finditer(PAGE.read_text())])
