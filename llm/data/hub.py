"""Single files of the Hugging Face hub, through its own cache."""

from pathlib import Path

from llm.errors import UserError


def hub_file(repository: str, file: str, revision: str | None = None, kind: str = "model") -> Path:
    """Raises FileNotFoundError if the repository is known not to have the file."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(repository, file, revision=revision, repo_type=kind))
    except Exception as error:  # The hub's client raises unrelated types for names, rights and networks.
        absent = isinstance(error, EntryNotFoundError)
        if isinstance(error, LocalEntryNotFoundError):
            # A mirror may answer with a bare 404. With no answer, the cache may remember that the file was absent.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            remembered = try_to_load_from_cache(repository, file, revision=revision, repo_type=kind) is not None
            absent = status == 404 or remembered or (constants.HF_HUB_OFFLINE and revision is not None)
        if absent:
            raise FileNotFoundError(file) from None
        raise UserError(
            f"Hugging Face did not give {file} of {repository} ({type(error).__name__}). "
            "Check the name, the network and HF_TOKEN, or give a local copy."
        ) from None
