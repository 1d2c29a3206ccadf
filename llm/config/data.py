"""The `data` section, and the settings of `dalsegno prepare`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from llm.config.base import Bytes, Name, Probability, Section, raise_conflicts

InputFormat = Literal["jsonl", "json", "csv", "parquet", "arrow", "text", "bin", "npy", "pt"]
TokenDtype = Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"]
MAX_SOURCES = 4096


class PrepareConfig(Section):
    """How raw files are tokenized into shards. These are also the options of `dalsegno prepare`."""

    tokenizer: str | None = None
    """A Hugging Face or tiktoken name, a path, `bytes`, or `train:N`, which yields to another source's tokenizer."""
    eos_token: str | None = None
    """The end-of-text token, if it is not the tokenizer's own."""
    eos: bool = True
    """End each document with the end-of-text token."""
    bos: bool = False
    """Start each document with the start-of-text token."""
    val_fraction: Probability | None = None
    """The share of documents that is held out for validation; by default 0.01."""
    format: InputFormat | None = None
    """The files' format, if their endings do not tell it."""
    encoding: str | None = None
    """For text that is neither UTF-8 nor UTF-16, such as `cp1252`."""
    text_field: str | None = None
    """The field or column that holds the text."""
    prompt_field: str | None = None
    """With `response_field`: text that the model reads but is not trained on."""
    response_field: str | None = None
    """With `prompt_field`: text that the model is trained on."""
    messages_field: str | None = None
    """The field that holds a conversation, if it is not `messages` or `conversations`, or not the only choice."""
    chat_template: str | None = None
    """For conversations: a Jinja file, or another tokenizer, whose template replaces the tokenizer's own."""
    pack: bool = False
    """Pack several conversations or examples into each row, with no attention across them."""
    text_unit: Literal["file", "paragraph", "line"] = "file"
    """What one document is in a plain text file."""
    token_dtype: TokenDtype | None = None
    """The type of the ids in token files that have no header or index. By default their content shows it."""
    pad_id: Annotated[int, Field(ge=-1)] | None = None
    """The token id that pads tokenized sequences that have no attention mask, or -1 if none does."""
    splits: bool = True
    """Keep a folder's validation and test files out of training. With `false`, every file is trained on."""
    subset: str | None = None
    """Which config of a Hugging Face data set to read, if its card lists several."""
    input_rules: Literal[1, 2] = 2
    """With 1, files are chosen and read as in release 1. A run that began under that release keeps 1 by itself."""
    skip_bad_records: bool = False
    """Count unreadable records and go on, where the default is to stop at the first."""
    max_record_size: Bytes = 512 * 2**20
    """The largest record that is read, in bytes or as in `512mib`."""
    shard_size: Bytes = 32 * 2**20
    """The size of a shard, in bytes or as in `32mib`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        conflicts = {}
        if bool(self.prompt_field) != bool(self.response_field):
            conflicts["response_field"] = "goes with prompt_field"
        if self.text_field and self.prompt_field:
            conflicts["text_field"] = "cannot be combined with prompt_field"
        if self.messages_field and (self.text_field or self.prompt_field):
            conflicts["messages_field"] = "cannot be combined with text_field or prompt_field"
        if self.shard_size >= 2**31:
            conflicts["shard_size"] = "must be under 2 GiB, as MDS offsets have 32 bits"
        raise_conflicts(conflicts)
        return self


class SourceConfig(Section):
    """One data set in a mixture."""

    path: str
    """Prepared or raw data, local or remote."""
    weight: NonNegativeFloat | None = None
    """Its share of the real tokens, relative to the others'. Without weights, each source counts by its size.

    With 0, the source is not read until a [stage](stages.md) gives it a weight.
    """
    prepare: PrepareConfig | None = None
    """For a raw source, the settings that differ from `data.prepare`."""
    made_from: str | None = None
    """In place of `data.made_from`, for this source."""


class DataConfig(Section):
    """What to train on, in which order, and which tokens count in the loss."""

    path: str | None = None
    """The only source: prepared or raw data, local or remote."""
    sources: dict[Name, SourceConfig] = Field(default_factory=dict, max_length=MAX_SOURCES)
    """In place of `path`, a mixture of sources, each under a name of your choice."""
    validation: dict[Name, str] | None = Field(default=None, max_length=MAX_SOURCES)
    """Validation sets by name; by default the sources' own, and `{}` for none. Of two splits, validation is taken."""
    tokenizer: str | None = None
    """If given, the data must have been prepared with this tokenizer. All sources must share one."""
    prepare: PrepareConfig = PrepareConfig()
    """How raw sources are tokenized."""
    made_from: str | None = None
    """The input to name in the `dalsegno prepare` command that is printed when `path` is missing."""

    shuffle: bool = True
    """Shuffle the sequences anew in each pass over a source."""
    num_canonical_nodes: PositiveInt = 16
    """The shuffle deals the shards into this many lists, and reads from all of them in turn."""
    shuffle_block_size: PositiveInt = 65_536
    """Each of those lists is shuffled within blocks of about this many sequences."""
    document_masking: bool = False
    """No attention across the documents that are packed in a sequence, and positions restart in each."""
    random_window: bool = False
    """Cut longer sequences to `max_seq_len` at a seeded offset for each batch. Validation takes their start."""
    target_mask_left: NonNegativeInt | None = None
    """A token id. Its last occurrence in a sequence, and all before it, do not count in the loss."""
    target_mask_individual: NonNegativeInt | None = None
    """A token id that never counts in the loss. A run of it at the end of a sequence is padding."""
    squash_mask_left: bool = False
    """Also remove the `target_mask_left` token from the sequence."""

    cache_limit: Bytes | None = None
    """Disk space on a node for this job's remote and compressed shards, as in `20gb`.

    It should hold `num_canonical_nodes` times a shuffle block and a shard, for each source, or shards are fetched
    repeatedly. Twice that lets the next blocks be fetched ahead. Local shards are read in place and never deleted.
    """
    num_workers: NonNegativeInt = 1
    """Threads that make batches."""
    prefetch: PositiveInt = 16
    """How many batches they make ahead."""

    @model_validator(mode="before")
    @classmethod
    def _inherit_prepare(cls, values: Any) -> Any:
        """Complete each source's `prepare` from the section's."""
        if not isinstance(values, dict):
            return values
        if not isinstance(values.get("prepare"), dict) or not isinstance(values.get("sources"), dict):
            return values
        sources = dict(values["sources"])
        for name, source in sources.items():
            if isinstance(source, dict) and isinstance(source.get("prepare"), dict):
                sources[name] = source | {"prepare": values["prepare"] | source["prepare"]}
        return values | {"sources": sources}

    @property
    def named_sources(self) -> dict[str, SourceConfig]:
        """The sources by name. A lone `path` is called `main`."""
        if self.path:
            return {"main": SourceConfig(path=self.path)}
        return self.sources

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        conflicts = {}
        if bool(self.path) == bool(self.sources):
            conflicts["path"] = "give either path or sources (null clears one)"
        has_weight = [source.weight is not None for source in self.sources.values() if source.weight != 0]
        if any(has_weight) and not all(has_weight):
            conflicts["sources"] = "give every source a weight, or none (but for 0)"
        if self.target_mask_left is not None and self.target_mask_left == self.target_mask_individual:
            conflicts["target_mask_individual"] = "must differ from target_mask_left"
        if self.squash_mask_left and None in (self.target_mask_left, self.target_mask_individual):
            conflicts["squash_mask_left"] = "needs both target masks"
        raise_conflicts(conflicts)
        return self
