"""From a YAML file and `key=value` overrides to a `RunConfig`, or to a list of all that is wrong."""

import contextlib
import copy
import difflib
import logging
import re
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from dalsegno.config import RunConfig
from dalsegno.inheritance import leaves_model_open, with_stored_model
from llm.config.base import Conflicts
from llm.errors import UserError
from llm.text import decode_text

log = logging.getLogger("dalsegno")
Mistakes = dict[str, str]
_UNKNOWN, _REQUIRED = "unknown key", "is required"


def recipes() -> dict[str, Path]:
    """The shipped recipes: inside the package when installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    folder = package / "yamls" if (package / "yamls").is_dir() else package.parent / "yamls"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> RunConfig:
    """Read a YAML file or a shipped recipe. Every mistake in it and in the overrides is reported in one error."""
    path = Path(source) if Path(source).is_file() else recipes().get(str(source))
    if path is None:
        raise UserError(f"{source} is neither a file nor a shipped recipe ({', '.join(recipes())}).")
    tree = _read(path)
    tree.setdefault("run_name", re.sub(r"[^\w.+=-]", "-", path.stem))
    mistakes: Mistakes = {}
    for override in sorted(overrides, key=lambda text: not text.partition("=")[0].endswith(".name")):
        _override(tree, override, mistakes)
    values = _resolve(tree, "", mistakes)
    values.pop("variables", None)
    if leaves_model_open(values):
        # Other mistakes should not wait for the network.
        found = _validate(values, mistakes)[1]
        awaited = {"model", "max_seq_len"}
        if early := {k: why for k, why in found.items() if k.split(".")[0] not in awaited or why != _REQUIRED}:
            raise refusal(early, str(path))
        values = with_stored_model(values)
    config, mistakes = _validate(values, mistakes)
    if config is None:
        raise refusal(mistakes, str(path))
    return config


def refusal(mistakes: Mistakes, where: str = "the config") -> UserError:
    count = f"{len(mistakes)} mistake{'s' if len(mistakes) > 1 else ''}"
    return UserError("\n".join([f"{count} in {where}:", *(f"  {key}: {why}" for key, why in mistakes.items())]))


@contextlib.contextmanager
def refusing_conflicts() -> Iterator[None]:
    """For the checks that have to wait for the ranks or the data."""
    try:
        yield
    except Conflicts as error:
        raise refusal(error.reasons) from None


def _read(path: Path) -> DictConfig:
    text = decode_text(path.read_bytes(), str(path))
    try:
        if not isinstance(yaml.compose(text), yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` settings.")
        return typing.cast(DictConfig, OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException) as error:
        raise UserError(f"{path} cannot be read: {' '.join(str(error).split())}") from None


def _override(tree: DictConfig, override: str, mistakes: Mistakes) -> None:
    key, equals, text = override.partition("=")
    if not equals or not re.fullmatch(r"\w[\w.\[\]+-]*", key):
        mistakes[override] = "an override is written key=value, as in optimizer.lr=1e-3"
        return
    try:
        value = typing.cast(dict, OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"])))["value"]
        if key.count(".") == 1 and key.endswith(".name"):
            _switch_kind(tree, key.removesuffix(".name"), value)
        OmegaConf.update(tree, key, value, merge=False)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        mistakes[key] = f"cannot be set to {text!r}: {str(error).splitlines()[0]}"


def _switch_kind(tree: DictConfig, key: str, name: str) -> None:
    """`optimizer.name=sgd` sets aside the file's settings that only the replaced kind has."""
    if key not in RunConfig.model_fields or not isinstance(tree.get(key), DictConfig):
        return
    kinds = _sections(RunConfig.model_fields[key].annotation)
    if chosen := [kind for kind in kinds if name in _tags(kind)]:
        for stale in [k for k in tree[key] if k not in chosen[0].model_fields and _has_key(kinds, k)]:
            log.info(f"{key}.{stale} from the file does not apply to {name}, and is left out.")
            del tree[key][stale]


def _resolve(node: Any, path: str, mistakes: Mistakes) -> Any:
    """Plain values, with each failed interpolation recorded in place of ending the walk."""
    if not OmegaConf.is_config(node):
        return node
    values = {}
    for key in node if OmegaConf.is_dict(node) else range(len(node)):
        try:
            values[key] = _resolve(node[key], f"{path}{key}.", mistakes)
        except OmegaConfBaseException as error:
            mistakes[f"{path}{key}"] = str(error).splitlines()[0]
    return values if OmegaConf.is_dict(node) else list(values.values())


def _validate(values: dict[str, Any], mistakes: Mistakes) -> tuple[RunConfig | None, Mistakes]:
    values = copy.deepcopy(values)
    # A section checks its keys against each other only once it has no unknown one, hence the second round.
    for _ in range(2):
        try:
            config = RunConfig.model_validate(values)
        except ValidationError as error:
            found: Mistakes = {}
            for detail in error.errors():
                for key, why in _explain(dict(detail), values).items():
                    found[key] = f"{found[key]}; or {why}" if key in found and why not in found[key] else why
            mistakes = found | mistakes
        else:
            if not mistakes:
                return config, {}
    return None, mistakes


def _explain(detail: dict[str, Any], values: dict[str, Any]) -> Mistakes:
    """Describe one of pydantic's errors. An unknown key is also taken out of `values`."""
    kind, given, context = detail["type"], detail["input"], detail.get("ctx", {})
    keys, owners = _locate(detail["loc"])
    path = ".".join(map(str, keys))
    if isinstance(context.get("error"), Conflicts):
        return {f"{path}.{key}".lstrip("."): why for key, why in context["error"].reasons.items()}
    if kind == "extra_forbidden":
        parent: Any = values
        for key in keys[:-1]:
            parent = parent[key]
        parent.pop(keys[-1], None)
        if kinds := [tag for other in _locate(keys)[1] if _has_key([other], str(keys[-1])) for tag in _tags(other)]:
            return {path: f"{_UNKNOWN} here; it goes with {'.'.join(map(str, keys[:-1]))}.name: {' or '.join(kinds)}"}
        return {path: _UNKNOWN + _suggest_key(str(keys[-1]), owners)}
    if kind == "union_tag_invalid":
        return {f"{path}.name": _choices(context["tag"], context["expected_tags"])}
    if kind == "literal_error":
        return {path: _choices(given, context["expected"])}
    if kind == "too_short" and given:
        return {}  # only because its wrong items were taken out, and each has its own line
    if kind == "missing":
        return {path: _REQUIRED}
    if kind == "value_error":
        return {path: str(context["error"])}
    if kind in ("model_type", "model_attributes_type", "dict_type"):
        return {path: f"should be a section of `key: value` settings, not {given!r}"}
    return {path: f"{detail['msg'].removeprefix('Input ')}, not {given!r}"}


def _locate(location: Sequence[str | int]) -> tuple[list[str | int], list[type[BaseModel]]]:
    """Pydantic's location without the names of union members, and the sections that the last key was sought in."""
    keys: list[str | int] = []
    sections: list[type[BaseModel]] = [RunConfig]
    owners, in_collection = sections, False
    for part in location:
        tagged = [section for section in sections if part in _tags(section)]
        if in_collection:
            keys.append(part)
            in_collection = False
        elif tagged and len(sections) > 1:
            sections = tagged
        elif sections:
            keys.append(part)
            owners = sections
            field = next((s.model_fields[str(part)] for s in sections if part in s.model_fields), None)
            annotation = field.annotation if field else None
            sections = _sections(annotation)
            members = (annotation, *typing.get_args(annotation))
            in_collection = any(typing.get_origin(member) in (dict, list, tuple) for member in members)
    return keys, owners


def _sections(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [section for argument in typing.get_args(annotation) for section in _sections(argument)]


def _tags(section: type[BaseModel]) -> tuple[str, ...]:
    return typing.get_args(section.model_fields["name"].annotation) if "name" in section.model_fields else ()


def _has_key(sections: list[type[BaseModel]], key: str) -> bool:
    return any(key in section.model_fields for section in sections)


def key_paths(section: type[BaseModel] = RunConfig) -> list[str]:
    """Every config key, by its full path."""
    paths = []
    for key, field in section.model_fields.items():
        paths += [key, *(f"{key}.{path}" for inner in _sections(field.annotation) for path in key_paths(inner))]
    return list(dict.fromkeys(paths))


def _suggest_key(key: str, owners: list[type[BaseModel]]) -> str:
    siblings = [name for owner in owners for name in owner.model_fields]
    key = {"learning_rate": "lr"}.get(key, key.lower())
    elsewhere = sorted((path for path in key_paths() if path.rpartition(".")[2] == key), key=lambda p: p.count("."))
    close = (
        difflib.get_close_matches(key, siblings, n=1, cutoff=0.8)
        or elsewhere
        or difflib.get_close_matches(key, siblings, n=1, cutoff=0.5)
    )
    return f"; did you mean {close[0]}?" if close else f"; the keys here are {', '.join(siblings)}"


def _choices(given: object, expected: str) -> str:
    options = re.findall(r"'([^']*)'", expected)
    close = difflib.get_close_matches(str(given).lower(), options, n=1)
    return f"{given!r} is not one of {', '.join(options) or expected}" + (
        f"; did you mean {close[0]}?" if close else ""
    )
