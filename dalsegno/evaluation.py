"""`dalsegno eval` on one rank. Each rank holds the whole model, and scores its share."""

from typing import Any

import torch

from dalsegno.machine import pick_device
from dalsegno.models import Model, load_model
from dalsegno.scoring import Scoring
from llm.config.data import DataConfig, PrepareConfig
from llm.config.parallel import ParallelConfig
from llm.data.prepare import usable_cores
from llm.data.sources import Sources, find_sources
from llm.errors import UserError
from llm.eval.choices import Task
from llm.eval.items import read_items
from llm.eval.likelihood import require_causal
from llm.eval.totals import Totals, batch_totals
from llm.objectives.build import build_objective
from llm.parallel.mesh import Layout, join


def evaluate(job: Scoring) -> dict[str, Any]:
    layout = join(ParallelConfig(), pick_device(job.device))
    ranks, loaded = layout.ranks, []
    if ranks.world > 1:
        torch.set_num_threads(min(torch.get_num_threads(), max(usable_cores() // ranks.world, 1)))
    items = ranks.first(lambda: job.task and read_items(job.task))  # so that a faulty file is found first
    ranks.each(lambda: loaded.append(load_model(job.model, job.device, job.average)))
    model = loaded[0]
    if len(origins := set(ranks.gather(model.origin))) > 1:
        raise UserError(f"The ranks found {' and '.join(sorted(origins))}. Name one checkpoints/step-N.")
    if job.task:
        require_causal(model.net)
    result: dict[str, Any] = {"model": model.origin}
    batch_tokens = job.batch_tokens or (16_384 if layout.device.type == "cuda" else 1024)
    if job.data:
        result |= _on_data(model, job, job.data, layout, batch_tokens)
    if job.task and items:
        task = Task(items, job.task.convention, model.tokenizer, layout)
        nll = task.ending_nll(model.net, batch_tokens)
        result |= {"task": job.task.path, "convention": job.task.convention}
        result |= task.metrics(nll, model.net.max_seq_len) | ({"ending_nll": task.gathered(nll)} if job.endings else {})
    ranks.gather(None)
    return result


@torch.no_grad()
def _on_data(model: Model, job: Scoring, path: str, layout: Layout, batch_tokens: int) -> dict[str, Any]:
    # These import Streaming, which takes seconds that a task need not wait.
    from llm.data.collator import Collator
    from llm.data.loader import BatchPipeline, ValidationLoader
    from llm.data.sequences import SequenceDataset
    from llm.data.shards import ShardReader

    net, found = model.net, []
    if (job.seq_len or 0) > net.max_seq_len:
        raise UserError(f"--seq-len is {job.seq_len}, and the model takes {net.max_seq_len} tokens.")
    raw = PrepareConfig(val_fraction=0, bos=model.tokenizer.leads_with_bos)
    config = DataConfig(path=path, prepare=raw, **model.description.masks)
    layout.ranks.each(lambda: found.append(_open(config, job.seq_len or net.max_seq_len, model)))
    sources = found[0]
    (split,) = (sources.validation or sources.train).values()
    reader = ShardReader([split], None, 0.0, layout.ranks)
    stored = (split.description or {}).get("seq_len") or len(reader.row(split, 0)[0])
    length = job.seq_len or min(stored, net.max_seq_len)
    if stored % length and not config.random_window:
        cure = f"Give a --seq-len that divides {stored}, or prepare the data with --seq-len {length}."
        raise UserError(
            f"{split.store.url} has rows of {stored} tokens, which do not cut into rows of {length}. {cure}"
        )
    rows = SequenceDataset(split, reader, length, config.random_window)
    rows.num_sequences = min(rows.num_sequences, job.limit or rows.num_sequences)

    objective = build_objective(model.objective, net.config)
    collate = Collator(config, length, net.config.vocab_size or 0, *sources.document_delimiters())
    # A batch holds the same rows on any number of ranks.
    global_rows = min(max(batch_tokens // length, 1), rows.num_sequences) * layout.data_size
    pipeline = BatchPipeline(
        config, collate, objective.prepare, global_rows, layout.data_rank, layout.data_size, layout.device
    )
    byte_lengths = torch.zeros(net.vocab_size, dtype=torch.int64)
    byte_lengths[: model.tokenizer.vocab_size] = torch.from_numpy(model.tokenizer.byte_lengths())
    sums = torch.zeros(len(Totals._fields), dtype=torch.float64, device=layout.device)

    def add_up(byte_lengths: torch.Tensor) -> None:
        for batch in ValidationLoader(rows, pipeline):
            if batch["counts"]["targets"]:
                batch = {key: v.to(layout.device) if isinstance(v, torch.Tensor) else v for key, v in batch.items()}
                sums.add_(batch_totals(objective(net, batch), batch, byte_lengths))

    layout.ranks.each(lambda: add_up(byte_lengths.to(layout.device)))
    if not (metrics := Totals(*layout.sum(sums.tolist())).metrics()):
        raise UserError(f"{split.store.url} has no token to score.")
    return {
        "data": split.store.url if sources.validation else path,
        "rows": rows.num_sequences,
        "seq_len": length,
        **metrics,
    }


def _open(config: DataConfig, seq_len: int, model: Model) -> Sources:
    sources = find_sources(config, seq_len, model.tokenizer.copy)
    if sources.tokenizer.fingerprint != model.tokenizer.fingerprint:
        raise UserError(
            f"The tokenizers differ: {config.path} has {sources.tokenizer}, and the model has {model.tokenizer}. "
            "Give --data the raw files, which are then prepared with the model's."
        )
    return sources
