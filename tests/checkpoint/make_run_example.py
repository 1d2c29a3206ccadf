"""Write the stored example of the current run folder format: `python -m tests.checkpoint.make_run_example`.

Run it once for each new version, before that version is released. The example has two stages, a rollback,
segments of metrics and a checkpoint from two ranks. It trains on the data set of version 1.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from llm.checkpoint.records import RUN_VERSION
from tests.harness import Launch, train_rank
from tests.hooks import At, Poison, stop_after, use_small_segments

FOLDER = Path(__file__).parent.resolve() / f"examples/run-version-{RUN_VERSION}"
SHARDS = "../version-1/shards"
CONFIG = {
    "run_name": "example",
    "save_folder": "run",
    "device": "cpu",
    "max_seq_len": 16,
    "max_duration": "9ba",
    "global_train_batch_size": 4,
    "data": {"sources": {"web": {"path": SHARDS}, "code": {"path": SHARDS}}},
    "stages": [
        {"name": "main", "duration": "5ba", "weights": {"web": 1, "code": 0}},
        {"name": "anneal", "global_train_batch_size": 2, "max_seq_len": 32, "weights": {"web": 1, "code": 3}},
    ],
    "model": {"d_model": 8, "n_layers": 1, "n_heads": 2, "ffn_hidden_size": 8, "pad_vocab_to": 1, "init": {"std": 0.2}},
    "optimizer": {"name": "sgd", "lr": 0.3, "momentum": 0.5},
    "scheduler": {"name": "linear", "t_warmup": "2ba"},
    "parallelism": {"strategy": "fsdp"},
    "callbacks": {"nan_guard": {"max_skips": 1}},
    "save_interval": "2ba",
    "save_num_checkpoints_to_keep": 1,
}


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    run = FOLDER / "run"
    shutil.rmtree(run, ignore_errors=True)
    FOLDER.mkdir(exist_ok=True)
    os.chdir(FOLDER)  # so that the stored paths are relative
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        config = scratch / "config.yaml"
        config.write_text(json.dumps(CONFIG))
        hooks = [At(1, use_small_segments, "init"), Poison([8]), *stop_after(7)]
        Launch(scratch, train_rank, ([str(config)], hooks), ranks=2).expect(75)

        finished = shutil.copytree(run, scratch / "run")
        Launch(scratch, train_rank, ([str(config), f"save_folder={finished}"], []), ranks=2).expect()
        records = map(json.loads, (finished / "metrics.jsonl").read_text().splitlines())
        losses = [record["loss/train/total"] for record in records]
    (FOLDER / "expected.json").write_text(json.dumps({"losses": losses}) + "\n")

    for name in (".lock", "report.html"):
        (run / name).unlink()
    shutil.rmtree(run / "checkpoints/step-5")  # kept at the boundary; one checkpoint is enough
    shutil.rmtree(run / "status")  # it has a version, and an example, of its own
    for path in run.rglob("stream.json"):
        path.write_text(path.read_text().replace(f"{FOLDER}/", ""))
    for path in run.glob("attempts/*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "example"}, indent=1))


if __name__ == "__main__":
    main()
