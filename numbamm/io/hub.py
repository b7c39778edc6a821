"""A model on the Hugging Face hub. Import this on first use: it imports the hub's client."""

import logging
from pathlib import Path

from huggingface_hub import HfApi, constants, errors

from .files import printable, quoted
from .folder import Folder, Source

_ANSWER_SECONDS = 10.0
_log = logging.getLogger("numbamm")


def open_repository(repo_id: str, revision: str | None) -> Source:
    """The repository on the hub or, failing that, as much of it as the local cache has."""
    api = HfApi(library_name="numbamm")
    try:
        info = api.model_info(repo_id, revision=revision, timeout=_ANSWER_SECONDS)
    except Exception as error:  # the client's HTTP library, and so its errors, vary by version
        failure = _explain(error, repo_id, revision)
        try:
            snapshot = api.snapshot_download(
                repo_id, revision=revision, local_files_only=True, ignore_patterns="*"
            )
        except (OSError, errors.HFValidationError):
            raise failure from error
        if not constants.HF_HUB_OFFLINE:
            _log.warning("using the cached copy of %s: %s", repo_id, printable(error))
        return _Cached(Path(snapshot), repo_id, failure)
    return _Repository(api, repo_id, revision, {file.rfilename for file in info.siblings or ()})


class _Repository(Source):
    def __init__(self, api: HfApi, repo_id: str, revision: str | None, names: set[str]) -> None:
        super().__init__(repo_id)
        self._api, self._repo_id, self._revision, self._names = api, repo_id, revision, names

    def names(self) -> list[str]:
        return list(self._names)

    def has(self, name: str) -> bool:
        return name in self._names

    def fetch(self, name: str) -> Path:
        try:
            path = Path(self._api.hf_hub_download(self._repo_id, name, revision=self._revision))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:  # the local disk's fault
                raise
            raise _explain(error, self._repo_id, self._revision) from error
        # Asking by branch has recorded its commit for offline use. Ask by that commit from now
        # on, so that a push can't mix the shards of two.
        self._revision = path.parents[name.count("/")].name
        return path


class _Cached(Folder):
    """A snapshot in the cache. Whatever it lacks is missing because of `failure`."""

    def __init__(self, root: Path, repo_id: str, failure: OSError) -> None:
        super().__init__(root)
        self.label = f"the cached copy of {repo_id}"
        self._failure = failure

    def missing(self, problem: str) -> OSError:
        return type(self._failure)(f"{self._failure}; {problem}")


def _explain(error: Exception, repo_id: str, revision: str | None) -> OSError:
    """One of Python's own errors, with a message of one line."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"load: {repo_id} is gated: accept its terms on the hub, and set HF_TOKEN"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(f"load: {repo_id} has no revision {quoted(revision)}")
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return FileNotFoundError(
            f"load: {quoted(repo_id)} is not a file or folder, nor a model that the Hugging Face"
            " hub will give (a private one needs HF_TOKEN)"
        )
    return ConnectionError(
        f"load: can't reach the Hugging Face hub for {repo_id} ({printable(error)})"
    )
