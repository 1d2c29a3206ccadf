"""What one preparation reads, and the key that says whether it has been done before."""

import functools
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llm.config.data import PrepareConfig
from llm.data.encoding import PIECE
from llm.data.inputs import InputFile, find_inputs
from llm.data.readers import read_records
from llm.data.records import Bad, Content, Pair
from llm.data.token_files import TOKEN_FORMATS
from llm.data.tokenizer import Tokenizer, load_tokenizer
from llm.errors import UserError
from llm.stores.base import checksum

log = logging.getLogger("dalsegno")
LEARNING_CHARACTERS = 256 * 2**20
Progress = Callable[[int, int], None]  # bytes of input read, and in all


@dataclass(frozen=True)
class Job:
    """What is to be prepared. Equal keys mean equal shards."""

    inputs: Sequence[str]
    seq_len: int
    config: PrepareConfig
    val_inputs: Sequence[str] = ()
    part: tuple[int, int] = (1, 1)
    tokenizer: Tokenizer | None = None  # in place of the config's
    out: str | None = None  # never read as input

    @functools.cached_property
    def files(self) -> list[tuple[InputFile, bool]]:
        """Each file, and whether all of it is for validation."""
        found, passed_over = find_inputs([*self.inputs, *self.val_inputs], self.config.format, self.out)
        if passed_over:
            log.info(f"Not data, so passed over ({len(passed_over)}): {', '.join(passed_over[:5])}")
        held_out = {file.name for file in find_inputs(self.val_inputs, self.config.format, self.out)[0]}
        if not held_out:
            # nanoGPT and llm.c keep their validation tokens in a file of their own.
            tokens = [file.name for file in found if file.format in TOKEN_FORMATS]
            named = {name for name in tokens if re.search(r"(?<![a-z])val(?![a-z])[^/]*$", name.lower())}
            if held_out := named if len(named) < len(found) else set():
                log.info(f"For validation, by name: {', '.join(sorted(held_out))}")
        return [(file, file.name in held_out) for file in found]

    @property
    def by_file(self) -> bool:
        """Parts take whole files where there are enough, and otherwise every n-th record."""
        return sum(not validation for _, validation in self.files) >= self.part[1]

    @functools.cached_property
    def own_files(self) -> list[tuple[InputFile, bool]]:
        return self.files[self.part[0] - 1 :: self.part[1]] if self.by_file else self.files

    @functools.cached_property
    def chosen_tokenizer(self) -> Tokenizer | None:
        """None where it is yet to be learned."""
        if self.tokenizer is None and self.config.tokenizer is None:
            raise UserError("No tokenizer is set. Give --tokenizer, or data.prepare.tokenizer in a config.")
        if self.tokenizer or str(self.config.tokenizer).startswith("train:"):
            return self.tokenizer
        return load_tokenizer(str(self.config.tokenizer), self.config.eos_token)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        settings = self.config.model_dump(exclude_defaults=True) | {"seq_len": self.seq_len}
        if tokenizer := self.chosen_tokenizer:
            settings["tokenizer"] = [checksum(tokenizer.serialized), tokenizer.eos_id, tokenizer.bos_id]
        return settings

    @functools.cached_property
    def key(self) -> str:
        content = [(file.identity(), file.format, validation) for file, validation in self.own_files]
        return checksum(json.dumps([content, self.settings, self.part], sort_keys=True).encode())

    def describe(self) -> dict[str, Any]:
        whole = checksum(json.dumps([(file.size, validation) for file, validation in self.files]).encode())
        return {"inputs": [*self.inputs, *self.val_inputs], "settings": self.settings, "key": self.key, "whole": whole}

    def folders(self) -> dict[str, str]:
        part = f"/part-{self.part[0]:05}-of-{self.part[1]:05}" if self.part[1] > 1 else ""
        return {"train": f"train{part}", "val": f"val{part}"}

    def records(self, after: tuple[int, int], eos_id: int | None, progress: Progress) -> Iterator[tuple[Any, Content]]:
        sizes = [0, *itertools.accumulate(file.size for file, _ in self.own_files)]
        every, mine = (1, 0) if self.by_file else (self.part[1], self.part[0] - 1)
        for index, (file, validation) in itertools.islice(enumerate(self.own_files), after[0], None):

            def on_read(position: int, before: int = sizes[index]) -> None:
                progress(before + position, sizes[-1])

            for number, (place, content) in enumerate(read_records(file, self.config, eos_id, on_read)):
                if (index, number) >= after and number % every == mine:
                    yield ((index, number + 1), f"{file.name}, {place}", validation), content

    def learning_text(self) -> Iterator[str]:
        """The start of the whole input, so that every part learns the same tokenizer."""
        left = LEARNING_CHARACTERS
        for file in (file for file, validation in self.files if not validation):
            for _, content in read_records(file, self.config, None):
                if isinstance(content, Bad):
                    continue  # reported when its turn comes to be packed
                if not isinstance(content, str | Pair):
                    raise UserError(f"{file.name} holds ids, which teach no tokenizer. Name the one that made them.")
                for text in [content] if isinstance(content, str) else content:
                    yield from (text[start : start + PIECE] for start in range(0, min(len(text), left), PIECE))
                    left -= len(text)
                if left <= 0:
                    return
