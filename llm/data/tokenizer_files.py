"""Downloads and reads a tokenizer's files, in Hugging Face's layout or a prepared data set's."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from llm.data.hub import hub_file, hub_request, hub_request_if_reachable
from llm.data.sentencepiece_import import from_sentencepiece
from llm.data.tokenizer_extras import DEFAULT_TEMPLATE, TokenizerExtras
from llm.errors import Unavailable, UserError
from llm.small_files import MAX_SETTINGS_BYTES, MAX_TOKENIZER_BYTES, parse_json, read_small_file

TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"  # holds NAME.jinja for each template but the default
GENERATION_FILE = "generation_config.json"
_CONFIG_FILES = ("config.json", "special_tokens_map.json", "tokenizer_config.json")  # later ones win
SETTINGS_FILES = (*_CONFIG_FILES, GENERATION_FILE, TEMPLATE_FILE)
_SLOW_TOKENIZER_FILES = ["*token*", "*vocab*", "merges.txt", "*.model", *SETTINGS_FILES, f"{TEMPLATE_FOLDER}/*.jinja"]
_CODE_AND_PICKLES = ["*.py", "*.pkl", "*.pt", "*.bin"]


class LoadedBackend(NamedTuple):
    """A tokenizer, and what the files beside it say of its special tokens."""

    backend: tokenizers.Tokenizer
    settings: dict[str, Any]  # the keys of Hugging Face's config files, such as `eos_token`, and `stop_ids`


def download_tokenizer(repository: str) -> Path:
    """Download a tokenizer from the Hugging Face hub, and return its folder in the hub's cache."""
    from huggingface_hub import snapshot_download

    def download_if_present(file: str, revision: str | None = None) -> Path | None:
        try:
            return hub_file(repository, file, revision)
        except FileNotFoundError:
            return None

    def download_slow_tokenizer() -> str:
        return snapshot_download(repository, allow_patterns=_SLOW_TOKENIZER_FILES, ignore_patterns=_CODE_AND_PICKLES)

    try:
        tokenizer_file = download_if_present("tokenizer.json")
        if tokenizer_file is None:
            return Path(hub_request(download_slow_tokenizer))
        # The folder is named for its commit. Asked for a commit, the cache can answer without the network.
        folder = tokenizer_file.parent
        # An outage must not pass for a missing file of settings. Only a cached tokenizer may do without the hub.
        request = hub_request_if_reachable if (folder / "tokenizer_config.json").exists() else hub_request
        for file in (*SETTINGS_FILES, *hub_template_files(repository, folder.name)):
            request(functools.partial(download_if_present, file, folder.name))
        return folder
    except Unavailable:
        raise
    except Exception as error:  # The hub's client raises unrelated types for names and permissions.
        cause = error.__context__ if isinstance(error, UserError) else error
        raise UserError(
            f"The tokenizer {repository!r} is not a local file, and Hugging Face did not give it "
            f"({type(cause).__name__}). "
            "Give a Hugging Face or tiktoken name, a tokenizer.json or its folder, bytes, or train:N."
        ) from None


def hub_template_files(repository: str, commit: str) -> list[str]:
    """List a repository's files of named chat templates. Where the hub gives no listing, those in its cache count."""
    from huggingface_hub import HfApi, constants, try_to_load_from_cache

    def list_templates() -> list[str]:
        entries = HfApi().list_repo_tree(repository, TEMPLATE_FOLDER, revision=commit)
        return [entry.path for entry in entries if is_template_file(entry.path)]

    try:
        listed = None if constants.HF_HUB_OFFLINE else hub_request_if_reachable(list_templates)
    except Unavailable:
        raise
    except Exception:  # The client raises unrelated types for a missing folder and for a mirror without listings.
        listed = None
    if listed is not None:
        return listed
    cached = try_to_load_from_cache(repository, "tokenizer.json", revision=commit)
    if not isinstance(cached, str):
        return []
    return [f"{TEMPLATE_FOLDER}/{path.name}" for path in Path(cached).parent.glob(f"{TEMPLATE_FOLDER}/*.jinja")]


def is_template_file(path: str) -> bool:
    """Whether this path within a model's folder is that of a named chat template."""
    folder, _, name = path.partition("/")
    return folder == TEMPLATE_FOLDER and name.endswith(".jinja") and "/" not in name


def read_tokenizer(path: Path) -> LoadedBackend:
    """Read a `tokenizer.json` or a SentencePiece model, or a folder with one. transformers converts other folders."""
    file = _find_tokenizer_json(path) if path.is_dir() else path
    try:
        settings = _read_settings(path if file is None else file.parent)
        file = file or _find_bare_sentencepiece_model(path, settings)
        if file is None:
            return _convert_slow_tokenizer(path, settings)
        data = read_tokenizer_file(file, str(file))
        if file.suffix == ".model":
            backend, special_tokens = from_sentencepiece(data, str(file))
            return LoadedBackend(backend, special_tokens | settings)
        return LoadedBackend(tokenizers.Tokenizer.from_str(data.decode("utf-8-sig")), settings)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises plain Exception.
        if "trust_remote_code" in str(error):  # transformers has no error type for this
            raise UserError(
                f"The tokenizer {path} needs code of its own, which is never run. "
                "Load it yourself if you trust it, and save it as a tokenizer.json."
            ) from None
        reason = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"{file or path} is not a tokenizer that can be read: {reason}") from None


def read_tokenizer_file(path: Path, name: str) -> bytes:
    """Read one of a tokenizer's files, within the limit for its kind. `name` is for messages."""
    if path.suffix == ".jinja":
        _refuse_outside_link(path, name)
    is_settings = path.name in SETTINGS_FILES or path.suffix == ".jinja"
    return read_small_file(path, name, MAX_SETTINGS_BYTES if is_settings else MAX_TOKENIZER_BYTES)


def _refuse_outside_link(template: Path, name: str) -> None:
    """Any text passes for a template, so a link could carry one of the user's private files into an export."""
    folder = template.parent.parent if template.parent.name == TEMPLATE_FOLDER else template.parent
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # In the hub's cache, every file is a link to the repository's `blobs`.
        folder = folder.parent.parent
    if not template.resolve().is_relative_to(folder):
        raise UserError(f"{name} is a link to a file outside its folder. If you meant that file, copy it there.")


def _find_tokenizer_json(folder: Path) -> Path | None:
    for file in (folder / "tokenizer.json", folder / "train/tokenizer.json"):
        if file.exists():
            return file
    return None


def _find_bare_sentencepiece_model(folder: Path, settings: dict[str, Any]) -> Path | None:
    """The folder's SentencePiece model, unless other files make a tokenizer of transformers' out of it."""
    if "tokenizer_class" in settings or "added_tokens_decoder" in settings or (folder / "added_tokens.json").exists():
        return None
    files = list(folder.glob("tokenizer.model" if "model_type" in settings else "*.model"))
    return files[0] if len(files) == 1 else None


def _convert_slow_tokenizer(folder: Path, settings: dict[str, Any]) -> LoadedBackend:
    from transformers import AutoTokenizer

    _refuse_other_classes(folder, settings)
    # Without the argument, transformers asks on the terminal whether to run the folder's own code.
    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return LoadedBackend(converted.backend_tokenizer, settings | converted.special_tokens_map)


def _refuse_other_classes(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a folder that names a class of transformers which is no fast tokenizer, before that class reads it.

    transformers calls `from_pretrained` on whichever class is named, and some of them load pickles.
    """
    import transformers
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    names = [_read_json(folder / file).get("tokenizer_class") for file in _CONFIG_FILES]
    if not any(names):
        default = TOKENIZER_MAPPING_NAMES.get(settings.get("model_type", ""))
        names = list(default) if isinstance(default, tuple) else [default]  # transformers 4 has a slow and a fast one
    for name in filter(None, names):
        named_class = getattr(transformers, f"{name}Fast", None) or getattr(transformers, name, None)
        is_fast = isinstance(named_class, type) and issubclass(named_class, transformers.PreTrainedTokenizerFast)
        if named_class is not None and not is_fast:
            raise UserError(f"{folder} names the class {name}, which cannot be converted. Give a tokenizer.json.")


def _read_settings(folder: Path) -> dict[str, Any]:
    """Merge what the files beside a tokenizer say of it. The description in a data set or export of ours wins."""
    settings: dict[str, Any] = {}
    for name in _CONFIG_FILES:
        settings.update(_read_json(folder / name))

    # As in transformers, files of templates replace those in tokenizer_config.json.
    template_files = {path.stem: path for path in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))}
    if (folder / TEMPLATE_FILE).exists():
        template_files = {DEFAULT_TEMPLATE: folder / TEMPLATE_FILE} | template_files
    if template_files:
        settings["chat_template"] = {name: _read_template(path) for name, path in template_files.items()}

    stop_ids = _read_json(folder / GENERATION_FILE).get("eos_token_id", settings.get("eos_token_id", []))
    settings["stop_ids"] = stop_ids if isinstance(stop_ids, list) else [stop_ids]

    for name in ("dalsegno.json", "dataset.json"):
        record = _read_json(folder / name)
        if record:
            settings.update(_as_settings(record["tokenizer"]))
    return settings


def _read_template(path: Path) -> str:
    """transformers reads a template as a text file, which turns Windows' line ends into plain ones."""
    return read_tokenizer_file(path, str(path)).decode().replace("\r\n", "\n")


def _as_settings(description: dict[str, Any]) -> dict[str, Any]:
    """Translate a tokenizer's stored description to Hugging Face's keys."""
    extras = TokenizerExtras.restore(description)
    settings = {
        "eos_token_id": description["eos_id"],
        "bos_token_id": description["bos_id"],
        "chat_template": extras.chat_templates,
        "additional_special_tokens": extras.additional_special_tokens,
        "stop_ids": extras.stop_ids,
        **extras.special_tokens,
    }
    return {key: value for key, value in settings.items() if value is not None}


def _read_json(path: Path) -> dict[str, Any]:
    """The keys of a JSON file that are not null, or none if there is no such file."""
    if not path.exists():
        return {}
    content = parse_json(read_small_file(path, str(path)), str(path))
    return {key: value for key, value in content.items() if value is not None}
