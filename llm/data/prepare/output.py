"""The folder that `prepare` and `merge` write to, and how a new data set there takes the place of an old one.

The old set stays whole until the new one is. New shards are numbered after the old ones, so none is written over. The
new index, description and tokenizer are first stored under `next/`, and then copied into place. A reader that comes
between two of those copies finds the rest under `next/` (see `open_split`), and the next command finishes them.
"""

import contextlib
import re
from typing import Any, NamedTuple

from llm.data.dataset import DESCRIPTION_FILE, NEXT_FOLDER, PROGRESS_FILE, TOKENIZER_FILE, commit_split
from llm.data.index import INDEX_FILE, read_index
from llm.data.tokenizer import Tokenizer
from llm.errors import AccessDenied, Corrupt, RunError, UserError
from llm.stores import Store, open_store
from llm.stores.base import Entry

INPUTS_FILE = "inputs.json"  # a hash of each input file, by its name, from which `--append` knows what is new
WHOLE_SET_FOLDERS = {"train": "train", "val": "val"}

_METADATA_FILES = (INDEX_FILE, DESCRIPTION_FILE, TOKENIZER_FILE, INPUTS_FILE)
# Every file that these commands write into a split's folder, including one whose write was interrupted.
_DATA_SET_FILE = re.compile(
    rf"(?P<part>part-\d+-of-\d+/)?(?P<next>{NEXT_FOLDER}/)?"
    rf"(?P<name>shard\.(?P<number>\d+)\.mds|{'|'.join(_METADATA_FILES)}|{PROGRESS_FILE})"
    r"(?P<partial>\..*partial)?"
)


class NewSplit(NamedTuple):
    """A split whose shards are stored, and which has no index yet."""

    shards: list[dict[str, Any]]
    description: dict[str, Any]


class Output:
    """The `train` and `val` folders of a data set, or of one of its parts."""

    def __init__(self, store: Store, folders: dict[str, str] = WHOLE_SET_FOLDERS) -> None:
        self.store = store
        self.folders = folders

    def files(self) -> dict[str, Entry]:
        files: dict[str, Entry] = {}
        for folder in self.folders.values():
            files.update(self.store.list(folder))
        return files

    def refuse_unrelated_files(self) -> None:
        """Refuse a folder with files that these commands did not write. Not even `--overwrite` deletes those."""
        unrelated_files = [key for key in self.files() if _parse(key) is None]
        if not unrelated_files and self.store.read_json(INDEX_FILE) is not None:
            unrelated_files.append(INDEX_FILE)  # the output folder is itself a split
        if unrelated_files:
            raise UserError(
                f"{self.store.url}/{unrelated_files[0]} is not part of a data set that this command made. "
                "Choose another --out."
            )

    def first_shard_numbers(self) -> dict[str, int]:
        """For each split, the number after that of the last shard in use."""
        numbers = dict.fromkeys(self.folders, 0)
        for key in self._shards_in_use():
            match = _parse(key)
            for split_name, folder in self.folders.items():
                if match and match["number"] and key.rpartition("/")[0] == folder:
                    numbers[split_name] = max(numbers[split_name], int(match["number"]) + 1)
        return numbers

    def delete_unfinished(self) -> None:
        """Delete what an interrupted job left, and keep the data set that is there, if any."""
        if self._is_finished():
            self._delete_unused(keep_parts=True)
            return
        # The indexes go first, so that what is left never looks complete.
        self.store.delete([f"{folder}/{INDEX_FILE}" for folder in self.folders.values()])
        in_use = self._shards_in_use()  # by a merged set
        self.store.delete([key for key in self.files() if key not in in_use])

    def publish(self, splits: dict[str, NewSplit], tokenizer: Tokenizer, inputs: dict[str, str] | None) -> None:
        """Make the new splits the data set. The old `val` stays if the description lists one and none is given."""
        files = self.files()
        self._check_shards_exist(splits, files)
        replaces = self._is_finished()
        self.store.delete([key for key in files if (match := _parse(key)) and match["next"] and self._owns(key)])

        folders = {name: f"{folder}/{NEXT_FOLDER}" if replaces else folder for name, folder in self.folders.items()}
        self.store.write_json(f"{folders['train']}/{INPUTS_FILE}", {"version": 1, "files": inputs})
        # Training comes last, because its index is what marks the data set as complete.
        for split_name in ("val", "train"):
            if split_name in splits:
                commit_split(self.store, folders[split_name], *splits[split_name], tokenizer)
        if replaces:
            self.finish_replacing()
        else:
            self.store.delete([f"{self.folders['train']}/{PROGRESS_FILE}"])

    def read_inputs(self) -> dict[str, str] | None:
        """Return the hash of each input file by its name, or None if the set does not record them."""
        record = self.store.read_json(f"{self.folders['train']}/{INPUTS_FILE}")
        return record.get("files") if isinstance(record, dict) else None

    def finish_replacing(self) -> None:
        """If a whole new data set waits under `next/`, put it in place and delete the old one. This may be repeated."""
        train = self.folders["train"]
        val = self.folders["val"]
        waiting = {*self.store.list(f"{train}/{NEXT_FOLDER}"), *self.store.list(f"{val}/{NEXT_FOLDER}")}
        if f"{train}/{NEXT_FOLDER}/{INDEX_FILE}" not in waiting:
            return
        description = self.store.read_json(f"{train}/{NEXT_FOLDER}/{DESCRIPTION_FILE}")

        # From this index until the training split's description follows it, readers go by `next/`.
        self._copy_into_place(train, INDEX_FILE)
        if f"{val}/{NEXT_FOLDER}/{INDEX_FILE}" in waiting:
            names = [INDEX_FILE, DESCRIPTION_FILE, TOKENIZER_FILE]
            if not self._has_file(f"{val}/{DESCRIPTION_FILE}"):
                names.reverse()  # or its index would pass for another tool's in between
            self._copy_into_place(val, *names)
        elif "val" not in description["splits"]:
            for name in _METADATA_FILES:
                self.store.delete([f"{val}/{name}"])
        self._copy_into_place(train, DESCRIPTION_FILE, TOKENIZER_FILE, INPUTS_FILE)

        self._delete_unused(keep_parts="appended" in description)
        self.store.delete([f"{train}/{NEXT_FOLDER}/{INDEX_FILE}"])
        self.store.delete(waiting)

    def _copy_into_place(self, folder: str, *names: str) -> None:
        for name in names:
            self.store.write(f"{folder}/{name}", self.store.read(f"{folder}/{NEXT_FOLDER}/{name}"))

    def _has_file(self, key: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self.store.open(key):
            return True
        return False

    def _is_finished(self) -> bool:
        return self._has_file(f"{self.folders['train']}/{INDEX_FILE}")

    def _owns(self, key: str) -> bool:
        """Whether a file is this output's own, and not that of a part within it."""
        match = _parse(key)
        return self.folders != WHOLE_SET_FOLDERS or (match is not None and not match["part"])

    def _shards_in_use(self) -> set[str]:
        """The keys of the shards in this output's indexes and, for a part, in those of the merged set too."""
        keys: set[str] = set()
        for folder in {*self.folders.values(), *WHOLE_SET_FOLDERS.values()}:
            try:
                index = read_index(open_store(f"{self.store.url}/{folder}"))
            except AccessDenied:
                raise
            except (Corrupt, UserError):  # a damaged index, whose shards nothing can read
                continue
            keys.update(f"{folder}/{shard.stored.basename}" for shard in index or ())
        return keys

    def _delete_unused(self, keep_parts: bool) -> None:
        """Delete the progress, half-written files, and the shards and whole parts that no index names."""
        in_use = self._shards_in_use()
        folders_in_use = {*self.folders.values(), *(key.rpartition("/")[0] for key in in_use)}
        unused = []
        for key in self.files():
            match = _parse(key)
            if match is None or key in in_use or (match["next"] and self._owns(key)):
                continue
            if keep_parts and not self._owns(key):
                continue
            is_metadata = match["name"] in _METADATA_FILES and not match["partial"]
            if not is_metadata or key.rpartition("/")[0] not in folders_in_use:
                unused.append(key)
        # The progress goes first, since it names shards. Then a part's index, so that half a part never looks whole.
        self.store.delete([key for key in unused if key.endswith((PROGRESS_FILE, INDEX_FILE))])
        self.store.delete(unused)

    def _check_shards_exist(self, splits: dict[str, NewSplit], files: dict[str, Entry]) -> None:
        for split_name, split in splits.items():
            for shard in split.shards:
                key = f"{self.folders[split_name]}/{shard['raw_data']['basename']}"
                if key not in files or files[key].size != shard["raw_data"]["bytes"]:
                    self.store.delete([f"{self.folders['train']}/{PROGRESS_FILE}"])
                    raise RunError(
                        f"The shard {self.store.url}/{key} is missing or has changed, so no index was written. "
                        "Run one `prepare` at a time for a data set or a part, and run this one again."
                    )


def _parse(key: str) -> re.Match[str] | None:
    """Take apart the key of a file within `train/` or `val/`. None if it is not one that these commands write."""
    return _DATA_SET_FILE.fullmatch(key.partition("/")[2])
