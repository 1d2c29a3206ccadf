"""The `data` section, and the settings of `dalsegno prepare`."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from llm.config.base import Bytes, Name, Probability, Section, require

InputFormat = Literal["jsonl", "json", "csv", "parquet", "arrow", "text", "bin", "npy", "pt"]


class PrepareConfig(Section):
    """Everything besides the input and the row length that decides what the shards hold."""

    tokenizer: str | None = None
    eos_token: str | None = None
    eos: bool = True
    bos: bool = False
    val_fraction: Probability | None = None
    format: InputFormat | None = None
    encoding: str | None = None
    text_field: str | None = None
    prompt_field: str | None = None
    response_field: str | None = None
    text_unit: Literal["file", "paragraph", "line"] = "file"
    skip_bad_records: bool = False
    max_record_size: Bytes = 512 * 2**20
    shard_size: Bytes = 32 * 2**20

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        require(
            (bool(self.prompt_field) == bool(self.response_field), "response_field", "goes with prompt_field"),
            (not (self.text_field and self.prompt_field), "text_field", "cannot be combined with prompt_field"),
            (self.shard_size < 2**31, "shard_size", "must be under 2 GiB, as MDS offsets have 32 bits"),
        )
        return self


class SourceConfig(Section):
    path: str
    weight: PositiveFloat | None = None
    prepare: PrepareConfig | None = None


class DataConfig(Section):
    path: str | None = None
    sources: dict[Name, SourceConfig] = Field(default_factory=dict)
    validation: dict[Name, str] | None = None
    tokenizer: str | None = None
    prepare: PrepareConfig = PrepareConfig()
    made_from: str | None = None

    shuffle: bool = True
    num_canonical_nodes: PositiveInt = 16
    shuffle_block_size: PositiveInt = 65_536
    document_masking: bool = False
    random_window: bool = False
    target_mask_left: NonNegativeInt | None = None
    target_mask_individual: NonNegativeInt | None = None
    squash_mask_left: bool = False

    cache_limit: Bytes | None = None
    num_workers: NonNegativeInt = 1
    prefetch: PositiveInt = 16

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        """A source's own `prepare` lists only where it differs from the section's."""
        if isinstance(values, dict) and all(isinstance(values.get(key), dict) for key in ("prepare", "sources")):
            sources = dict(values["sources"])
            for name, source in sources.items():
                if isinstance(source, dict) and isinstance(source.get("prepare"), dict):
                    sources[name] = source | {"prepare": values["prepare"] | source["prepare"]}
            return values | {"sources": sources}
        return values

    @property
    def named_sources(self) -> dict[str, SourceConfig]:
        return {"main": SourceConfig(path=self.path)} if self.path else self.sources

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        left, single = self.target_mask_left, self.target_mask_individual
        weighted = {source.weight is not None for source in self.sources.values()}
        require(
            (bool(self.path) != bool(self.sources), "path", "give either path or sources (null clears one)"),
            (len(weighted) < 2, "sources", "give every source a weight, or none"),
            (left is None or left != single, "target_mask_individual", "must differ from target_mask_left"),
            (not self.squash_mask_left or None not in (left, single), "squash_mask_left", "needs both target masks"),
        )
        return self
