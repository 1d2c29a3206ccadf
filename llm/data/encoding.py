"""From records to token ids, on all cores and in the input's order."""

import array
import collections
import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.records import Bad, Content, Example, Pair
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

IGNORE = -100
PIECE = 2**17  # characters given to the tokenizer at once; it needs some 100 bytes of memory for each
_CONTEXT = 128
_WORD_END = re.compile(r"\S(?=\s)")
Encoded = np.ndarray | Example | Bad
Tag = TypeVar("Tag")


class Encoder:
    def __init__(self, tokenizer: Tokenizer, config: PrepareConfig, seq_len: int) -> None:
        for kind, wanted, index in (("eos", config.eos, tokenizer.eos_id), ("bos", config.bos, tokenizer.bos_id)):
            if wanted and index is None:
                cure = "Name one with --eos-token, or give --no-eos." if kind == "eos" else "Leave out --bos."
                raise UserError(f"{tokenizer.name} has no {kind.upper()} token. {cure}")
        self.tokenizer, self.seq_len, self.vocab_size = tokenizer, seq_len, tokenizer.vocab_size
        self.dtype = np.dtype("uint16" if self.vocab_size <= 2**16 else "uint32")
        self._before = np.array([tokenizer.bos_id] * config.bos, self.dtype)
        self._after = np.array([tokenizer.eos_id] * config.eos, self.dtype)
        self._own, self._unclaimed = threading.local(), [tokenizer.model]

    def encode_all(self, records: Iterable[tuple[Tag, Content]], workers: int) -> Iterator[list[tuple[Tag, Encoded]]]:
        """Batches of results. Threads suffice: the tokenizer releases the interpreter's lock."""
        with ThreadPoolExecutor(workers) as pool:
            running: collections.deque[Future[list[tuple[Tag, Encoded]]]] = collections.deque()
            for batch in _batches(records):
                running.append(pool.submit(lambda items: [(tag, self.encode(item)) for tag, item in items], batch))
                # A bad record may end the job, and the next could take long to find.
                while len(running) > (0 if isinstance(batch[-1][1], Bad) else 8 * workers):
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def encode(self, content: Content) -> Encoded:
        if isinstance(content, Bad):
            return content
        if isinstance(content, str):
            return np.concatenate([self._before, *self._pieces(content), self._after])
        if isinstance(content, np.ndarray):
            return self._out_of_range(content) or content.astype(self.dtype)
        if isinstance(content, Pair):
            prompt = np.concatenate([self._before, *self._pieces(content.prompt)])
            ids = np.concatenate([prompt, *self._pieces(content.response), self._after]).astype(np.int64)
            content = Example(ids, np.where(np.arange(len(ids)) < len(prompt), IGNORE, ids))
        scored = np.flatnonzero(content.labels != IGNORE)
        if not len(scored) or scored[-1] == 0:
            return Bad("no label after the first position is scored")
        end = scored[-1] + 1  # what follows the last scored label is padding
        if end > self.seq_len:
            return Bad(f"the example has {end:,} tokens, and a row holds {self.seq_len:,} (raise --seq-len)")
        bad = self._out_of_range(content.ids[:end]) or self._out_of_range(content.labels[scored])
        return bad or Example(content.ids[:end].astype(self.dtype), content.labels[:end].astype(np.int32))

    def _out_of_range(self, ids: np.ndarray) -> Bad | None:
        if len(wrong := ids[(ids < 0) | (ids >= self.vocab_size)]):
            return Bad(f"the id {wrong[0]} is not among the {self.vocab_size:,} of {self.tokenizer.name}")
        return None

    def _ids(self, text: str) -> list[int]:
        if not hasattr(self._own, "model"):  # threads that share one queue at its word cache
            try:
                self._own.model = self._unclaimed.pop()
            except IndexError:
                self._own.model = self.tokenizer.copy().model
        return self._own.model.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _pieces(self, text: str) -> Iterator[np.ndarray]:
        """The text's ids, made piece by piece.

        Each piece is encoded after some of the text before it, whose ids are then dropped, because many
        tokenizers treat the start of their input specially.
        """
        start, context, dropped = 0, 0, 0
        while start < len(text):
            end, next_context, next_dropped = self._cut(text, start + PIECE)
            ids = array.array("I", self._ids(text[start - context : end]))  # four times as fast as numpy on a list
            yield np.asarray(ids)[dropped:].astype(self.dtype)
            start, context, dropped = end, next_context, next_dropped

    def _cut(self, text: str, near: int) -> tuple[int, int, int]:
        """A place that no token spans, with the characters of context before it and the ids they make."""
        if near + PIECE // 2 >= len(text):
            return len(text), 0, 0
        word_ends = (match.end() for match in _WORD_END.finditer(text, near, near + PIECE // 4))
        for cut in itertools.chain(itertools.islice(word_ends, 32), range(near, near + 64)):
            before = self._ids(text[cut - _CONTEXT : cut])
            if self._ids(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
                return cut, _CONTEXT, len(before)
        return near, 0, 0


def _batches(records: Iterable[tuple[Tag, Content]]) -> Iterator[list[tuple[Tag, Content]]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        content = record[1]
        size += 64 + (len(content[0]) + len(content[1]) if isinstance(content, Pair | Example) else len(content))
        if size >= PIECE or isinstance(content, Bad):
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
