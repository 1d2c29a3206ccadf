"""What a tokenizer's files say beyond its vocabulary: chat templates, named special tokens and stop ids."""

import dataclasses
from typing import Any

import tokenizers

DEFAULT_TEMPLATE = "default"  # transformers' name for the template that is used unless another is asked for
_UNNAMED_TOKENS_KEYS = ("additional_special_tokens", "extra_special_tokens")  # in transformers 4, and in 5


@dataclasses.dataclass(frozen=True)
class TokenizerExtras:
    """The settings that travel with a tokenizer, but are no part of its identity: they change no text's token ids."""

    chat_templates: dict[str, str] = dataclasses.field(default_factory=dict)  # Jinja source, by name
    special_tokens: dict[str, str] = dataclasses.field(default_factory=dict)  # such as `pad_token`; not BOS or EOS
    additional_special_tokens: list[str] = dataclasses.field(default_factory=list)  # those without a name
    stop_ids: list[int] = dataclasses.field(default_factory=list)  # that end generation, besides the EOS token

    def describe(self) -> dict[str, Any]:
        """Return the fields that are set. Without any, a tokenizer is described as release 1 described it."""
        return {key: value for key, value in dataclasses.asdict(self).items() if value}

    @classmethod
    def restore(cls, description: dict[str, Any]) -> "TokenizerExtras":
        """Read the fields from a tokenizer's stored description. Raises TypeError if one has the wrong type."""
        stored = {field.name: description[field.name] for field in dataclasses.fields(cls) if field.name in description}
        extras = cls(**stored)
        _check_types("chat_templates", extras.chat_templates, dict, str)
        _check_types("special_tokens", extras.special_tokens, dict, str)
        _check_types("additional_special_tokens", extras.additional_special_tokens, list, str)
        _check_types("stop_ids", extras.stop_ids, list, int)
        # An export writes these keys into tokenizer_config.json, where others could name classes and files.
        if not all(_names_a_token(key) for key in extras.special_tokens):
            raise TypeError("special_tokens has a key that names no token")
        return extras

    @classmethod
    def from_settings(
        cls, settings: dict[str, Any], backend: tokenizers.Tokenizer, eos_id: int | None
    ) -> "TokenizerExtras":
        """Read the merged contents of Hugging Face's config files. Raises TypeError for a value of the wrong type."""
        templates = settings.get("chat_template") or {}
        if isinstance(templates, str):
            templates = {DEFAULT_TEMPLATE: templates}
        elif isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}

        named = dict(settings)
        unnamed: list[Any] = []
        for key in _UNNAMED_TOKENS_KEYS:
            tokens = settings.get(key) or []
            if isinstance(tokens, dict):
                named.update(tokens)
            else:
                unnamed.extend(tokens)
        pad_id = settings.get("pad_token_id")  # from the model's config, where -1 stands for none
        if isinstance(pad_id, int) and 0 <= pad_id < backend.get_vocab_size():
            named.setdefault("pad_token", backend.id_to_token(pad_id))
        special_tokens = {
            key: token_text(token)
            for key, token in named.items()
            if _names_a_token(key) and isinstance(token, str | dict)  # `add_bos_token`, for one, is a flag
        }

        # transformers would give a new id to a token that the vocabulary lacks, and the model has no row for it.
        def is_known(text: str) -> bool:
            return backend.token_to_id(text) is not None

        stop_ids = dict.fromkeys(settings.get("stop_ids", ()))
        return cls.restore(
            {
                "chat_templates": templates,
                "special_tokens": {key: text for key, text in sorted(special_tokens.items()) if is_known(text)},
                "additional_special_tokens": list(filter(is_known, dict.fromkeys(map(token_text, unnamed)))),
                "stop_ids": [token_id for token_id in stop_ids if token_id != eos_id],
            }
        )

    def filled_in_from(self, other: "TokenizerExtras") -> "TokenizerExtras":
        """Return these settings, with what they lack taken from `other`. The stop ids are those of both."""
        return TokenizerExtras(
            chat_templates=self.chat_templates or other.chat_templates,
            special_tokens=other.special_tokens | self.special_tokens,
            additional_special_tokens=self.additional_special_tokens or other.additional_special_tokens,
            stop_ids=list(dict.fromkeys([*self.stop_ids, *other.stop_ids])),
        )


def token_text(token: Any) -> str:
    """The text of a special token, which Hugging Face's files give as a string or as an object."""
    return token["content"] if isinstance(token, dict) else token


def _names_a_token(key: str) -> bool:
    return key.endswith("_token") and key not in ("bos_token", "eos_token")


def _check_types(key: str, values: Any, container: type, item: type) -> None:
    items = values.values() if isinstance(values, dict) else values
    if not isinstance(values, container) or not all(type(value) is item for value in items):
        raise TypeError(f"{key} must hold values of the type {item.__name__}")
