"""Single files of the Hugging Face hub, through its own cache."""

from pathlib import Path

from llm.errors import UserError


def hub_file(repository: str, file: str, revision: str | None = None, kind: str = "model") -> Path:
    """Raises FileNotFoundError if the repository is known not to have the file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, revision=revision, repo_type=kind))
    except Exception as error:  # The hub's client raises unrelated types for names, rights and networks.
        if isinstance(error, LocalEntryNotFoundError):  # no answer, but the cache remembers what was absent
            absent = try_to_load_from_cache(repository, file, revision=revision, repo_type=kind) is not None
        else:
            absent = isinstance(error, EntryNotFoundError)
        if absent:
            raise FileNotFoundError(file) from None
        raise UserError(
            f"Hugging Face did not give {file} of {repository} ({type(error).__name__}). "
            "Check the name, the network and HF_TOKEN, or give a local copy."
        ) from None
