"""Reads which files make up which config and split from a Hugging Face data set's card, its `README.md`."""

import logging
import posixpath
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml
from pydantic import BaseModel

from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import matches_glob
from llm.data.prepare.limits import MAX_DESCRIPTION_SIZE
from llm.errors import UserError

log = logging.getLogger("dalsegno")

CARD_FILE = "README.md"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_CONFIGS_SECTION = re.compile(r"^configs:.*\n(?:[-\s#].*\n|\n)*", re.MULTILINE)
_MAX_NAMES_SHOWN = 20


class _SplitFiles(BaseModel):
    """One split of a config."""

    split: str
    path: str | list[str]


class _Config(BaseModel):
    """One entry of a card's `configs`. The hub's pages call it a subset."""

    config_name: str = "default"
    default: bool = False
    data_dir: str = ""
    data_files: str | list[str | _SplitFiles] | None = None

    def match(self, paths: Collection[str]) -> dict[str, str | None]:
        """Return those of `paths` that belong to this config, each with the split that the card names, if it does."""
        entries = self.data_files if isinstance(self.data_files, list) else [self.data_files or "**"]
        splits: dict[str, str | None] = {}
        for entry in entries:
            split = None if isinstance(entry, str) else entry.split
            patterns = entry if isinstance(entry, str) else entry.path
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                full_pattern = posixpath.normpath(posixpath.join(self.data_dir, pattern))
                literal_start = re.split(r"[*?\[]", full_pattern)[0]
                for path in paths:
                    if path.startswith(literal_start) and matches_glob(path.split("/"), full_pattern.split("/")):
                        splits[path] = split
        return splits


class _NoAliases(yaml.BaseLoader):
    """Reads every value as text. It refuses aliases, with which a few lines can stand for gigabytes."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):
            raise yaml.YAMLError("it has an alias")
        return super().compose_node(parent, index)


class Subset(NamedTuple):
    """The config of a data set that is read."""

    name: str
    splits: dict[str, str | None]  # by the path of each of its files: the split's name on the card, if it has one


def choose_subset(card: InputFile, paths: Collection[str], requested: str | None) -> Subset | None:
    """Pick the requested config, or the default, or the only one that is present. None if the card lists none."""
    configs = _read_configs(card)
    if requested is not None:
        configs_to_try = [config for config in configs if config.config_name == requested]
    else:
        configs_to_try = [config for config in configs if config.default or config.config_name == "default"]
    for config in configs_to_try:
        if splits := config.match(paths):
            return Subset(config.config_name, splits)

    present = [Subset(config.config_name, splits) for config in configs if (splits := config.match(paths))]
    if not present:
        return None
    if len(present) == 1 and requested is None:
        return present[0]
    names = ", ".join(subset.name for subset in present[:_MAX_NAMES_SHOWN])
    if len(present) > _MAX_NAMES_SHOWN:
        names += f" and {len(present) - _MAX_NAMES_SHOWN:,} more"
    problem = "several configs, which may share documents" if requested is None else f"no config {requested!r}"
    raise UserError(
        f"{card.name} lists {problem}. Choose one with --subset, or name their folders as inputs. There are: {names}."
    )


def _read_configs(card: InputFile) -> list[_Config]:
    text = card.read_whole(MAX_DESCRIPTION_SIZE).decode("utf-8-sig", "replace").replace("\r\n", "\n")
    front_matter = _FRONT_MATTER.match(text)
    # Only this section is parsed, since the others can take megabytes.
    section = None if front_matter is None else _CONFIGS_SECTION.search(front_matter[1] + "\n")
    if section is None:
        return []
    try:
        entries = yaml.load(section[0], _NoAliases)["configs"]
        # Old cards list only the configs' names.
        return [_Config.model_validate(entry) for entry in entries if not isinstance(entry, str)]
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        log.warning(f"The `configs` of {card.name} cannot be read, so the splits are taken from the files' names.")
        return []
