"""Tokenizes records on all cores, keeping the order of the input."""

import collections
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import tokenizers

from llm.config.data import PrepareConfig
from llm.data.mds import IGNORE_INDEX
from llm.data.prepare.chat_encoder import ChatEncoder, ChatExamples, UnusedConversation
from llm.data.prepare.conversations import Conversation
from llm.data.prepare.long_text import tokenize_in_chunks, tokenize_in_chunks_as_release_1
from llm.data.prepare.records import BadRecord, Content, LabeledExample, PromptResponse
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

CHUNK_SIZE = 2**17  # characters given to the tokenizer at once; it needs some 100 bytes of memory for each
_RECORD_OVERHEAD = 64  # added to each record's size, so that a batch of empty records is bounded too
_PENDING_BATCHES_PER_WORKER = 8

Encoded = np.ndarray | LabeledExample | ChatExamples | UnusedConversation | BadRecord
Origin = TypeVar("Origin")  # whatever the caller wants back with each result


class RecordEncoder:
    """Turns records into token ids of the stored dtype, with the special tokens that the config asks for."""

    def __init__(self, tokenizer: Tokenizer, config: PrepareConfig, seq_len: int) -> None:
        if config.eos and tokenizer.eos_id is None:
            raise UserError(f"{tokenizer.name} has no EOS token. Name one with --eos-token, or give --no-eos.")
        if config.bos and tokenizer.bos_id is None:
            raise UserError(f"{tokenizer.name} has no BOS token. Leave out --bos.")
        self.tokenizer = tokenizer
        self.seq_len = seq_len
        self.vocab_size = tokenizer.vocab_size
        self.dtype = np.dtype("uint16" if self.vocab_size <= 2**16 else "uint32")
        self._prefix = np.array([tokenizer.bos_id] if config.bos else [], self.dtype)
        self._suffix = np.array([tokenizer.eos_id] if config.eos else [], self.dtype)
        self._input_rules = config.input_rules
        self.chat = ChatEncoder(tokenizer, seq_len, self.dtype, add_bos=config.bos)
        self._thread_local = threading.local()
        self._unused_backends = [tokenizer.backend]

    def encode_all(
        self, records: Iterable[tuple[Origin, Content]], num_workers: int
    ) -> Iterator[list[tuple[Origin, Encoded]]]:
        """Yield the results in batches, in order. Threads suffice, because the tokenizer releases the GIL."""
        with ThreadPoolExecutor(num_workers) as pool:
            pending: collections.deque[Future[list[tuple[Origin, Encoded]]]] = collections.deque()
            for batch in _batch_records(records):
                pending.append(pool.submit(self._encode_batch, batch))
                max_pending = _PENDING_BATCHES_PER_WORKER * num_workers
                _, last_content = batch[-1]
                if isinstance(last_content, BadRecord):
                    max_pending = 0  # it may end the job, and the next record could take long to find
                while len(pending) > max_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _encode_batch(self, batch: list[tuple[Origin, Content]]) -> list[tuple[Origin, Encoded]]:
        return [(origin, self.encode(content)) for origin, content in batch]

    def encode(self, content: Content) -> Encoded:
        """Tokenize one record, or check the token ids that it already holds."""
        if isinstance(content, BadRecord):
            return content
        if isinstance(content, str):
            return np.concatenate([self._prefix, *self._tokenize_in_chunks(content), self._suffix])
        if isinstance(content, np.ndarray):
            problem = self._check_vocabulary(content)
            return content.astype(self.dtype) if problem is None else problem
        if isinstance(content, Conversation):
            return self.chat.encode(content)
        if isinstance(content, PromptResponse):
            content = self._tokenize_prompt_response(content)
        return self._trim_and_check(content)

    def _tokenize_prompt_response(self, content: PromptResponse) -> LabeledExample:
        prompt_ids = np.concatenate([self._prefix, *self._tokenize_in_chunks(content.prompt)])
        response_ids = np.concatenate([*self._tokenize_in_chunks(content.response), self._suffix])
        token_ids = np.concatenate([prompt_ids, response_ids]).astype(np.int64)
        labels = token_ids.copy()
        labels[: len(prompt_ids)] = IGNORE_INDEX
        return LabeledExample(token_ids, labels)

    def _trim_and_check(self, example: LabeledExample) -> LabeledExample | BadRecord:
        """Drop the padding, which is whatever follows the last scored label, and check that the rest fits a row."""
        scored_positions = np.flatnonzero(example.labels != IGNORE_INDEX)
        if len(scored_positions) == 0 or scored_positions[-1] == 0:
            return BadRecord("no label after the first position is scored")
        length = scored_positions[-1] + 1
        if length > self.seq_len:
            return BadRecord(f"the example has {length:,} tokens, and a row holds {self.seq_len:,} (raise --seq-len)")
        token_ids = example.token_ids[:length]
        for values in (token_ids, example.labels[scored_positions]):
            problem = self._check_vocabulary(values)
            if problem is not None:
                return problem
        return LabeledExample(token_ids.astype(self.dtype), example.labels[:length].astype(np.int32))

    def _check_vocabulary(self, token_ids: np.ndarray) -> BadRecord | None:
        invalid_ids = token_ids[(token_ids < 0) | (token_ids >= self.vocab_size)]
        if len(invalid_ids) == 0:
            return None
        return BadRecord(f"the token id {invalid_ids[0]} is not among the {self.vocab_size:,} of {self.tokenizer.name}")

    def _thread_backend(self) -> tokenizers.Tokenizer:
        """Return this thread's copy of the tokenizer. Threads that shared one would contend for its word cache."""
        if not hasattr(self._thread_local, "backend"):
            try:
                self._thread_local.backend = self._unused_backends.pop()  # atomic, so one thread gets the original
            except IndexError:
                self._thread_local.backend = self.tokenizer.copy().backend
        return self._thread_local.backend

    def _tokenize(self, text: str) -> list[int]:
        return self._thread_backend().encode_batch_fast([text], add_special_tokens=False)[0].ids

    def _tokenize_in_chunks(self, text: str) -> Iterator[np.ndarray]:
        in_chunks = tokenize_in_chunks_as_release_1 if self._input_rules == 1 else tokenize_in_chunks
        for token_ids in in_chunks(text, self._tokenize, CHUNK_SIZE):
            yield token_ids.astype(self.dtype)


def _batch_records(records: Iterable[tuple[Origin, Content]]) -> Iterator[list[tuple[Origin, Content]]]:
    """Group records into batches of about CHUNK_SIZE characters or tokens. A bad record ends its batch."""
    batch = []
    batch_size = 0
    for origin, content in records:
        batch.append((origin, content))
        batch_size += _RECORD_OVERHEAD + _content_size(content)
        if batch_size >= CHUNK_SIZE or isinstance(content, BadRecord):
            yield batch
            batch = []
            batch_size = 0
    if batch:
        yield batch


def _content_size(content: Content) -> int:
    if isinstance(content, BadRecord):
        return 0
    if isinstance(content, PromptResponse):
        return len(content.prompt) + len(content.response)
    if isinstance(content, Conversation):
        return sum(_RECORD_OVERHEAD + len(message["content"]) for message in content.messages)
    if isinstance(content, LabeledExample):
        return len(content.token_ids) + len(content.labels)
    return len(content)
