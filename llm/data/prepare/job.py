"""One `dalsegno prepare` job: the files that it reads, and the key that tells whether it has been done before."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm.config.data import PrepareConfig
from llm.data.prepare.chat_template import load_chat_templates
from llm.data.prepare.conversations import Conversation
from llm.data.prepare.encoder import CHUNK_SIZE
from llm.data.prepare.input_file import InputFile
from llm.data.prepare.readers import read_records
from llm.data.prepare.records import BadRecord, Content, PromptResponse
from llm.data.prepare.selection import JobFile, select_files, select_held_out
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.stores.base import checksum

log = logging.getLogger("dalsegno")

OnProgress = Callable[[int, int], None]  # called with the bytes of input read so far, and their total
TOKENIZER_TRAINING_CHARACTERS = 256 * 2**20


class Part(NamedTuple):
    """`--part I/N`: one machine's share of the input."""

    number: int  # from 1
    total: int

    @property
    def folder_name(self) -> str:
        return f"part-{self.number:05}-of-{self.total:05}"

    def split_folders(self) -> dict[str, str]:
        """Return the folder, within the output, that this part writes for each split."""
        if self.total == 1:
            return {"train": "train", "val": "val"}
        return {"train": f"train/{self.folder_name}", "val": f"val/{self.folder_name}"}


WHOLE_INPUT = Part(1, 1)


class InputCursor(NamedTuple):
    """The next record to read. Both indexes count from 0."""

    file_index: int
    record_index: int


class RecordOrigin(NamedTuple):
    """Where a record comes from."""

    location: str  # such as "corpus.jsonl, line 7"
    is_validation: bool
    next_cursor: InputCursor  # where a resumed job starts once this record is written
    changes: Mapping[str, int]  # what the reader changed in it


@dataclass(frozen=True)
class PrepareJob:
    """The inputs and settings of one preparation."""

    inputs: Sequence[str]
    seq_len: int
    config: PrepareConfig
    val_inputs: Sequence[str] = ()
    part: Part = WHOLE_INPUT
    tokenizer: Tokenizer | None = None  # overrides the config's
    out: str | None = None  # the output folder, which is never read as input
    for_evaluation: bool = False  # of a folder with splits, read only the held-out one

    @functools.cached_property
    def files(self) -> list[JobFile]:
        """The files of all parts."""
        if self.for_evaluation and self.config.input_rules > 1:
            files = [file for location in self.inputs for file in select_held_out(location, self.config)]
            return [JobFile(file, is_validation=False) for file in files]
        return select_files(self.inputs, self.val_inputs, self.config, self.out)

    @property
    def parts_take_whole_files(self) -> bool:
        """Whether there is a training file for each part. Otherwise each part takes every n-th record."""
        train_files = [file for file, is_validation in self.files if not is_validation]
        return len(train_files) >= self.part.total

    @functools.cached_property
    def part_files(self) -> list[JobFile]:
        """The files that this part reads."""
        if self.parts_take_whole_files:
            return self.files[self.part.number - 1 :: self.part.total]
        return self.files

    @functools.cached_property
    def pretrained_tokenizer(self) -> Tokenizer | None:
        """The tokenizer, or None for `train:N`, which is yet to be trained."""
        if self.tokenizer is not None:
            return self.with_chat_template(self.tokenizer)
        if self.config.tokenizer is None:
            raise UserError("No tokenizer is set. Give --tokenizer, or data.prepare.tokenizer in a config.")
        if self.config.tokenizer.startswith("train:"):
            return None
        return self.with_chat_template(load_tokenizer(self.config.tokenizer, self.config.eos_token))

    def with_chat_template(self, tokenizer: Tokenizer) -> Tokenizer:
        """Return the tokenizer, or if the config names a chat template, a copy that has that one."""
        if self._chat_templates is None:
            return tokenizer
        tokenizer = tokenizer.copy()
        tokenizer.extras = dataclasses.replace(tokenizer.extras, chat_templates=self._chat_templates)
        return tokenizer

    @functools.cached_property
    def _chat_templates(self) -> dict[str, str] | None:
        return load_chat_templates(self.config.chat_template) if self.config.chat_template else None

    @functools.cached_property
    def chat_key(self) -> str | None:
        """A hash of the tokenizer's chat templates and the special tokens that they may name. None without any.

        It is no part of `settings` and `key`, since it decides the shards of conversations only.
        """
        tokenizer = self.pretrained_tokenizer
        if tokenizer is None or not tokenizer.extras.chat_templates:
            return None
        contents = [tokenizer.extras.chat_templates, tokenizer.special_tokens]
        return checksum(json.dumps(contents, sort_keys=True).encode())

    @property
    def key_with_template(self) -> str:
        """Like `key`, for use before it is known whether the input holds conversations."""
        return self.key if self.chat_key is None else f"{self.key}-{self.chat_key[:16]}"

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Everything besides the input that decides the shards. A tokenizer counts by its content, not its name."""
        settings = self.config.model_dump(exclude_defaults=True, exclude={"input_rules"})
        settings["seq_len"] = self.seq_len
        if self._chat_templates is not None:
            settings["chat_template"] = checksum(json.dumps(self._chat_templates, sort_keys=True).encode())
        tokenizer = self.pretrained_tokenizer
        if tokenizer is not None:
            settings["tokenizer"] = [checksum(tokenizer.serialized), tokenizer.eos_id, tokenizer.bos_id]
        return settings

    @functools.cached_property
    def key(self) -> str:
        """A hash of this part's input and the settings. Jobs with equal keys write equal shards."""
        contents = []
        for file, is_validation in self.part_files:
            companion_ids = [companion.content_id() for companion in file.companions]
            contents.append([file.content_id(), file.format, is_validation, *companion_ids])
        hashed: list[object] = [contents, self.settings, self.part]
        if self.config.input_rules > 1:  # under rules 1 the key is release 1's, so that its cache is found
            hashed.append(self.config.input_rules)
        return checksum(json.dumps(hashed, sort_keys=True).encode())

    def with_rules_of(self, description: dict[str, Any]) -> "PrepareJob":
        """Return this job under release 1's rules, if that is the very job that made the described data set.

        A run may depend on that data set, so the same command must not replace it.
        """
        stored = description.get("job", {})
        same_inputs = stored.get("inputs") == [*self.inputs, *self.val_inputs]
        if not same_inputs or stored.get("input_rules", 1) > 1 or self.config.input_rules == 1:
            return self
        old_job = dataclasses.replace(self, config=self.config.model_copy(update={"input_rules": 1}))
        with contextlib.suppress(UserError):  # the files have changed to ones that release 1 refused
            if old_job.key == stored.get("key"):
                log.warning("Keeping the data set as release 1 read its files. To read them anew, give --overwrite.")
                return old_job
        return self

    def input_hash(self, file: InputFile) -> str:
        """A short hash of an input file's content."""
        return checksum(file.content_id().encode())[:20]

    def input_hashes(self) -> dict[str, str]:
        """The hash of each file that this part reads, by its full name."""
        return {input_name(file): self.input_hash(file) for file, _ in self.part_files}

    def describe(self) -> dict[str, Any]:
        """Return the `job` entry of `dataset.json`. By `whole`, `merge` checks that all parts had the same input."""
        file_sizes = [(file.size, is_validation) for file, is_validation in self.files]
        return {
            "inputs": [*self.inputs, *self.val_inputs],
            "settings": self.settings,
            "input_rules": self.config.input_rules,
            "key": self.key,
            "whole": checksum(json.dumps(file_sizes).encode()),
        }

    def records(self, start: InputCursor, on_progress: OnProgress | None) -> Iterator[tuple[RecordOrigin, Content]]:
        """Yield this part's records from `start` on."""
        record_stride = self.part.total
        first_record = self.part.number - 1
        if self.parts_take_whole_files:
            record_stride = 1
            first_record = 0

        total_bytes = sum(file.size for file, _ in self.part_files)
        earlier_files_bytes = sum(file.size for file, _ in self.part_files[: start.file_index])

        def on_read(offset: int) -> None:
            if on_progress is not None:
                on_progress(earlier_files_bytes + offset, total_bytes)

        for file_index in range(start.file_index, len(self.part_files)):
            file, is_validation = self.part_files[file_index]
            for record_index, record in enumerate(read_records(file, self.config, self.pretrained_tokenizer, on_read)):
                already_written = file_index == start.file_index and record_index < start.record_index
                if already_written or record_index % record_stride != first_record:
                    continue
                next_cursor = InputCursor(file_index, record_index + 1)
                location = f"{file.name}, {record.location}"
                yield RecordOrigin(location, is_validation, next_cursor, record.changes), record.content
            earlier_files_bytes += file.size

    def tokenizer_training_text(self) -> Iterator[str]:
        """Yield the start of the whole input, not of this part, so that every part trains the same tokenizer."""
        characters_left = TOKENIZER_TRAINING_CHARACTERS
        for file, is_validation in self.files:
            if is_validation:
                continue
            for record in read_records(file, self.config, tokenizer=None):
                for text in _texts_of(record.content, file.name):
                    for start in range(0, min(len(text), characters_left), CHUNK_SIZE):
                        yield text[start : start + CHUNK_SIZE]
                    characters_left -= len(text)
                if characters_left <= 0:
                    return


def input_name(file: InputFile) -> str:
    """A file's name, whatever the working directory."""
    return file.name if "://" in file.name else os.path.abspath(file.name)


def _texts_of(content: Content, file_name: str) -> list[str]:
    if isinstance(content, BadRecord):
        return []  # it is reported later, when the records are packed
    if isinstance(content, str):
        return [content]
    if isinstance(content, PromptResponse):
        return [content.prompt, content.response]
    if isinstance(content, Conversation):
        return [message["content"] for message in content.messages]
    raise UserError(f"{file_name} holds token ids, so no tokenizer can be trained on it. Name the one that made them.")
