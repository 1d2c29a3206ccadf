"""Preparation, as a whole process, beside llm-foundry's converter and `tokenizers` alone; then the loader's rate."""

import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.common import Cost, foundry_python, measure, note, parser
from dalsegno.commands.printing import show
from llm.data.prepare.inputs import DEMO_CORPUS, find_inputs
from llm.data.tokenizer import END_OF_TEXT

TOKENIZER, LENGTH = "openai-community/gpt2", 2048
TOKENIZERS_ALONE = """
import json, sys, tokenizers
texts = [json.loads(line)["text"] for line in open(sys.argv[1], encoding="utf-8")]
model = tokenizers.Tokenizer.from_file(sys.argv[2])
print(sum(len(e.ids) for at in range(0, len(texts), 512) for e in model.encode_batch_fast(texts[at : at + 512])))
"""
FOUNDRY = f"""
import sys
from llmfoundry.command_utils import convert_dataset_json_from_args as convert
convert(sys.argv[1], sys.argv[2], None, {LENGTH}, "train", sys.argv[3], eos_text="{END_OF_TEXT}")
"""


def write_corpus(path: Path, lines: list[str], size: float) -> None:
    with path.open("w", encoding="utf-8") as file:
        for line in itertools.cycle(lines):
            if file.write(line) and file.tell() >= size:
                return


def loader_rate(data: Path) -> float:
    from dalsegno.config.load import load_config
    from dalsegno.training.setup import build_setup

    settings = [f"data.path={data}", f"max_seq_len={LENGTH}", "global_train_batch_size=8", "device=cpu"]
    batches = iter(build_setup(load_config("tiny", settings)).data.train)
    started = time.perf_counter()
    return sum(batch["counts"]["tokens"] for batch in itertools.islice(batches, 2000)) / (time.perf_counter() - started)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--input", type=Path, help="JSONL with a text field; by default Python's standard library")
    options.add_argument("--megabytes", type=float, default=31, help="the input is repeated up to this size")
    arguments = options.parse_args()
    if arguments.input:
        lines = [line.rstrip("\n") + "\n" for line in arguments.input.open(encoding="utf-8")]
    else:
        texts = (Path(file.name).read_text(encoding="utf-8") for file in find_inputs([DEMO_CORPUS], None)[0])
        lines = [json.dumps({"text": text}) + "\n" for text in texts]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        small, large, log = folder / "small.jsonl", folder / "large.jsonl", folder / "log"
        write_corpus(small, lines, arguments.megabytes * 1e6)
        write_corpus(large, lines, 10 * small.stat().st_size)
        # All three load it from disk, so that no network is timed.
        tokenizer = Path(hf_hub_download(TOKENIZER, "tokenizer.json")).parent
        for file in ("config.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
            hf_hub_download(TOKENIZER, file)

        def ours(corpus: Path) -> Cost:
            command = ["dalsegno", "prepare", corpus, "--out", corpus.with_suffix(""), "--tokenizer", tokenizer]
            return measure([sys.executable, "-m", *command, "--seq-len", LENGTH, "--overwrite", "--json"], log)

        note("Timing dalsegno and tokenizers, five times each")
        alone_command = [sys.executable, "-c", TOKENIZERS_ALONE, small, tokenizer / "tokenizer.json"]
        own, alone = zip(*((ours(small), measure(alone_command, log)) for _ in range(5)), strict=True)
        seconds, alone_seconds = (statistics.median(cost.seconds for cost in costs) for costs in (own, alone))
        note("Timing llm-foundry")
        command = [foundry_python(), "-c", FOUNDRY, small, folder / "foundry", tokenizer]
        foundry = measure(command, log, HF_DATASETS_CACHE=str(folder / "cache"), HF_DATASETS_OFFLINE="1")
        note("Timing ten times the input")
        tenfold, tokens = ours(large), json.loads(own[0].output)["tokens"]
        result = {
            "input_mb": small.stat().st_size / 1e6,
            "tokens": tokens,
            "seconds": {"dalsegno": seconds, "tokenizers": alone_seconds, "llm_foundry": foundry.seconds},
            "bytes_per_token": {
                key: sum(shard.stat().st_size for shard in (folder / at).rglob("*.mds")) / tokens
                for key, at in (("dalsegno", "small"), ("llm_foundry", "foundry"))
            },
            "peak_memory_gb": own[0].peak_gb,
            "vs_llm_foundry": foundry.seconds / seconds,
            "share_of_tokenizer_rate": alone_seconds / seconds,
            "tenfold_time": tenfold.seconds / seconds,
            "tenfold_memory": tenfold.peak_gb / statistics.median(cost.peak_gb for cost in own),
            "loader_tokens_per_sec": loader_rate(folder / "large"),
        }
    show(result, arguments.json)


if __name__ == "__main__":
    main()
