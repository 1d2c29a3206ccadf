"""Translate RoPE's settings between a config.json and our config.

transformers 4 has `rope_theta` and `partial_rotary_factor` at the top level, beside a section `rope_scaling`.
transformers 5 has all of them in `rope_parameters`. It reads the older layout too, so an export writes that one.
"""

from typing import Any

from llm.config.base import Section
from llm.config.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling

_KINDS: dict[str, type[Section]] = {"linear": LinearScaling, "llama3": Llama3Scaling, "yarn": YarnScaling}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_REQUIRED_KEYS = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"], "yarn": ["factor"]}
_UNUSED_KEYS = (_ORIGINAL_LENGTH, "finetuned")  # found beside kinds for which transformers does not read them


def read_rope(hf_config: dict[str, Any]) -> dict[str, Any]:
    """Return a config.json in transformers 4's layout, with our own section or None as its `rope_scaling`.

    Raises ValueError for a kind or an option that we lack, and where transformers 4 and 5 would disagree.
    """
    hf_config = dict(hf_config)
    scalings = []
    for section_name in ("rope_parameters", "rope_scaling"):
        section = hf_config.get(section_name)
        if not section:
            continue
        options = dict(section)
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in options:
                hf_config[key] = options.pop(key)
        try:
            scalings.append(_read_scaling(options, hf_config))
        except ValueError as error:
            raise ValueError(f"{section_name} is {section}, {error}") from None
    if len(scalings) == 2 and scalings[0] != scalings[1]:
        raise ValueError(f"rope_scaling is {hf_config['rope_scaling']}, and rope_parameters says otherwise. Keep one")
    hf_config["rope_scaling"] = scalings[0] if scalings else None
    return hf_config


def write_scaling(scaling: RopeScaling) -> dict[str, Any]:
    """Return transformers' `rope_scaling` section. Options at their defaults are left out."""
    section: dict[str, Any] = {"rope_type": scaling.name}
    for key, value in scaling.model_dump(exclude={"name"}).items():
        if key == "original_max_seq_len":
            section[_ORIGINAL_LENGTH] = value
        elif key in _REQUIRED_KEYS[scaling.name] or not scaling.is_default(key):
            section[key] = value
    return section


def _read_scaling(options: dict[str, Any], hf_config: dict[str, Any]) -> dict[str, Any] | None:
    """Turn transformers' options into our `rope_scaling`. The text of a ValueError continues a sentence."""
    older_name = options.pop("type", "default")
    name = options.pop("rope_type", older_name)
    if name == "default" and not options:
        return None
    if name == "default":
        raise ValueError("which has options but no rope_type that takes them")
    if name not in _KINDS:
        raise ValueError(f"and {name} is not among the kinds of RoPE scaling here ({', '.join(_KINDS)})")
    fields = _KINDS[name].model_fields
    missing = [key for key in _REQUIRED_KEYS[name] if key not in options]
    if missing:
        raise ValueError(f"which lacks {missing[0]}")
    unknown = [key for key in options if key not in fields and key not in _UNUSED_KEYS]
    if unknown:
        raise ValueError(f"and {unknown[0]} is no option of {name}")

    scaling = {"name": name} | {key: value for key, value in options.items() if key in fields}
    if name != "linear":
        scaling["original_max_seq_len"] = _original_length(options, hf_config)
    if name == "yarn":
        return _without_idle_yarn_options(scaling, hf_config)
    return scaling


def _original_length(options: dict[str, Any], hf_config: dict[str, Any]) -> Any:
    length = options.get(_ORIGINAL_LENGTH) or hf_config.get("max_position_embeddings")
    if hf_config.get(_ORIGINAL_LENGTH, length) != length:  # only transformers 5 would take this one
        raise ValueError(f"and the top level has another {_ORIGINAL_LENGTH}. State the right one in both")
    return length


def _without_idle_yarn_options(scaling: dict[str, Any], hf_config: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that have no effect in transformers, since our config refuses such settings."""
    scaling = dict(scaling)
    if scaling["factor"] is None:
        scaling["factor"] = hf_config.get("max_position_embeddings", 0) / scaling["original_max_seq_len"]
    if "truncate" in scaling:
        scaling["truncate"] = bool(scaling["truncate"])
    for key in ("beta_fast", "beta_slow"):
        if not scaling.get(key):
            scaling.pop(key, None)
    has_both_mscales = scaling.get("mscale") and scaling.get("mscale_all_dim")
    if not has_both_mscales or scaling.get("attention_factor") is not None:
        scaling.pop("mscale", None)
        scaling.pop("mscale_all_dim", None)
    return scaling
