"""Time `dalsegno prepare` as a whole process, beside llm-foundry and `tokenizers` alone. Then time the loader."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from benchmarks.common import ProcessResult, argument_parser, foundry_python, log_progress, measure_process
from dalsegno.commands.printing import show
from llm.data.prepare.inputs import DEMO_CORPUS, find_inputs
from llm.data.tokenizer import END_OF_TEXT

_TOKENIZER = "openai-community/gpt2"
_SEQ_LEN = 2048
_LOADER_BATCHES = 2000

# The peers, as scripts for `python -c`.
_TOKENIZERS_SCRIPT = """
import json, sys, tokenizers
corpus, tokenizer_file = sys.argv[1:]
texts = [json.loads(line)["text"] for line in open(corpus, encoding="utf-8")]
tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file)
num_tokens = 0
for start in range(0, len(texts), 512):
    num_tokens += sum(len(encoding.ids) for encoding in tokenizer.encode_batch_fast(texts[start : start + 512]))
print(num_tokens)
"""
_FOUNDRY_SCRIPT = f"""
import sys
from llmfoundry.command_utils import convert_dataset_json_from_args
corpus, out, tokenizer = sys.argv[1:]
convert_dataset_json_from_args(corpus, out, None, {_SEQ_LEN}, "train", tokenizer, eos_text="{END_OF_TEXT}")
"""


def _read_documents(path: Path | None) -> list[str]:
    """Return the lines of a JSONL file or, without one, a line for each file of Python's standard library."""
    if path:
        with path.open(encoding="utf-8") as file:
            return [line.rstrip("\n") + "\n" for line in file]
    input_files, _ = find_inputs([DEMO_CORPUS], None)
    texts = (Path(input_file.name).read_text(encoding="utf-8") for input_file in input_files)
    return [json.dumps({"text": text}) + "\n" for text in texts]


def _write_corpus(path: Path, lines: list[str], num_bytes: float) -> None:
    """Repeat the lines until the file has this size."""
    with path.open("w", encoding="utf-8") as file:
        for line in itertools.cycle(lines):
            file.write(line)
            if file.tell() >= num_bytes:
                return


def _download_tokenizer() -> Path:
    """Return the tokenizer's folder. All three programs load it from disk, so that no network is timed."""
    for filename in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        hf_hub_download(_TOKENIZER, filename)
    return Path(hf_hub_download(_TOKENIZER, "tokenizer.json")).parent


def _run_ours(corpus: Path, out: Path, tokenizer: Path, log: Path) -> ProcessResult:
    options = ["--out", out, "--tokenizer", tokenizer, "--seq-len", _SEQ_LEN, "--overwrite", "--json"]
    return measure_process([sys.executable, "-m", "dalsegno", "prepare", corpus, *options], log)


def _run_tokenizers(corpus: Path, tokenizer: Path, log: Path) -> ProcessResult:
    return measure_process([sys.executable, "-c", _TOKENIZERS_SCRIPT, corpus, tokenizer / "tokenizer.json"], log)


def _run_foundry(corpus: Path, out: Path, tokenizer: Path, log: Path) -> ProcessResult:
    command = [foundry_python(), "-c", _FOUNDRY_SCRIPT, corpus, out, tokenizer]
    return measure_process(command, log, HF_DATASETS_CACHE=str(out.parent / "cache"), HF_DATASETS_OFFLINE="1")


def _shard_bytes(dataset: Path) -> int:
    return sum(shard.stat().st_size for shard in dataset.rglob("*.mds"))


def _loader_tokens_per_sec(dataset: Path) -> float:
    from dalsegno.config.load import load_config
    from dalsegno.training.setup import build_setup

    overrides = [f"data.path={dataset}", f"max_seq_len={_SEQ_LEN}", "global_train_batch_size=8", "device=cpu"]
    batches = iter(build_setup(load_config("tiny", overrides)).data.train)
    started = time.perf_counter()
    num_tokens = sum(batch["counts"]["tokens"] for batch in itertools.islice(batches, _LOADER_BATCHES))
    return num_tokens / (time.perf_counter() - started)


def compare(lines: list[str], num_bytes: float, folder: Path) -> dict[str, Any]:
    """Prepare a corpus of `num_bytes` with each program, and one of ten times that size with ours."""
    corpus = folder / "small.jsonl"
    large_corpus = folder / "large.jsonl"
    log = folder / "log"
    _write_corpus(corpus, lines, num_bytes)
    _write_corpus(large_corpus, lines, 10 * corpus.stat().st_size)
    tokenizer = _download_tokenizer()

    log_progress("Timing dalsegno and tokenizers, five times each")
    our_runs = []
    tokenizers_runs = []
    for _ in range(5):
        our_runs.append(_run_ours(corpus, folder / "small", tokenizer, log))
        tokenizers_runs.append(_run_tokenizers(corpus, tokenizer, log))
    log_progress("Timing llm-foundry")
    foundry_run = _run_foundry(corpus, folder / "foundry", tokenizer, log)
    log_progress("Timing ten times the input")
    large_run = _run_ours(large_corpus, folder / "large", tokenizer, log)

    our_seconds = statistics.median(run.seconds for run in our_runs)
    tokenizers_seconds = statistics.median(run.seconds for run in tokenizers_runs)
    num_tokens = json.loads(our_runs[0].output)["tokens"]
    return {
        "input_mb": corpus.stat().st_size / 1e6,
        "tokens": num_tokens,
        "seconds": {"dalsegno": our_seconds, "tokenizers": tokenizers_seconds, "llm_foundry": foundry_run.seconds},
        "bytes_per_token": {
            "dalsegno": _shard_bytes(folder / "small") / num_tokens,
            "llm_foundry": _shard_bytes(folder / "foundry") / num_tokens,
        },
        "peak_memory_gb": our_runs[0].peak_gb,
        "vs_llm_foundry": foundry_run.seconds / our_seconds,
        "share_of_tokenizer_rate": tokenizers_seconds / our_seconds,
        "tenfold_time": large_run.seconds / our_seconds,
        "tenfold_memory": large_run.peak_gb / statistics.median(run.peak_gb for run in our_runs),
        "loader_tokens_per_sec": _loader_tokens_per_sec(folder / "large"),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--input", type=Path, help="JSONL with a text field; by default Python's standard library")
    parser.add_argument("--megabytes", type=float, default=31, help="the input is repeated up to this size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = compare(_read_documents(arguments.input), arguments.megabytes * 1e6, Path(folder))
    show(result, arguments.json)


if __name__ == "__main__":
    main()
