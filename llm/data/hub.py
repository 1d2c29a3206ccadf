"""Downloads single files from the Hugging Face hub, through the hub's own cache."""

from pathlib import Path

from llm.errors import UserError


def hub_file(repository: str, file: str, revision: str | None = None, kind: str = "model") -> Path:
    """Return the local path of a file of a `model` or `dataset` repository, downloading it if need be.

    Raises FileNotFoundError if the repository is known not to have the file.
    """
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, revision=revision, repo_type=kind))
    except Exception as error:  # The hub's client raises unrelated types for names, permissions and networks.
        if _means_no_such_file(error, repository, file, revision, kind):
            raise FileNotFoundError(file) from None
        raise UserError(
            f"Hugging Face did not give {file} of {repository} ({type(error).__name__}). "
            "Check the name, the network and HF_TOKEN, or give a local copy."
        ) from None


def _means_no_such_file(error: Exception, repository: str, file: str, revision: str | None, kind: str) -> bool:
    """Tell a file that the repository lacks from a download that failed."""
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, EntryNotFoundError)

    # A mirror may answer with a bare 404, which the client reports as a miss in its cache.
    response = getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) == 404:
        return True
    # With no answer from the hub, the cache may remember that the file was absent.
    if try_to_load_from_cache(repository, file, revision=revision, repo_type=kind) is not None:
        return True
    return constants.HF_HUB_OFFLINE and revision is not None
