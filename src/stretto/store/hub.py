"""Listing and downloading the files of a Hugging Face repository.

The hub's own client cannot resume a download in a later run, so the transfers are written here.
"""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from stretto.base.errors import ModelError
from stretto.base.files import human_size
from stretto.store.progress import progress
from stretto.store.retries import requested_wait, with_retries

# Looks at the start of a file that is being downloaded. It returns False if it needs more bytes,
# and raises a ModelError to end the download.
StartCheck = Callable[[Path], bool]

_RANGE_BYTES = 8 << 30  # The hub's servers refuse to send the largest files in one piece.
_FIRST_CHECK_BYTES = 64 << 10  # A start check runs here, and then whenever the size has doubled.


class UnreachableError(ModelError):
    """Hugging Face cannot be asked now, so a copy in a cache may stand in."""


@dataclass(frozen=True)
class Repository:
    """One revision of a repository, with the names of its files."""

    name: str
    revision: str
    files: list[str]
    is_complete: bool = True  # False if `files` lists only what the hub's cache holds

    @staticmethod
    def look_up(name: str) -> "Repository":
        """Ask Hugging Face for the repository's latest revision."""
        with _hub_errors_explained(name):
            info = with_retries(
                lambda: hub.model_info(name, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT),
                name,
                is_first_contact=True,
            )
        files = [sibling.rfilename for sibling in info.siblings or []]
        return Repository(name, info.sha or "main", files)

    @staticmethod
    def from_hub_cache(name: str) -> "Repository | None":
        """List what other programs have already downloaded, for use without a network."""
        home = hub_cache_folder(name)
        reference = home / "refs" / "main"
        if not reference.is_file():
            return None
        snapshot = home / "snapshots" / reference.read_text(errors="replace").strip()
        paths = [path for path in snapshot.rglob("*") if path.is_file()]
        files = [path.relative_to(snapshot).as_posix() for path in paths]
        return Repository(name, snapshot.name, files, is_complete=False)

    def fetch(self, file: str, folder: Path, check_start: StartCheck | None = None) -> Path:
        """Return the file's path in the hub's own cache, or else download it into `folder`."""
        cached = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        path = Path(cached) if isinstance(cached, str) else folder / local_name(file)
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with _hub_errors_explained(self.name):
                url = hub.hf_hub_url(self.name, file, revision=self.revision)
                _Download(url, path, check_start).run()
        elif check_start:
            check_start(path)
        return path


def hub_cache_folder(repository: str) -> Path:
    """The folder in which Hugging Face's own tools keep a repository's files."""
    with _hub_errors_explained(repository):
        return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"))


def local_name(file: str) -> str:
    """Turn a repository's file into a name that stays within its folder on any system."""
    return re.sub(r"[\\:]", "_", PurePosixPath(file).name)


@contextmanager
def _hub_errors_explained(repo: str) -> Iterator[None]:
    """Turn the errors of the hub's client into messages that name the remedy."""
    login = "run `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        page = f"{constants.ENDPOINT}/{repo}"
        raise ModelError(f"{repo} is gated: accept its terms at {page}, then {login}") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise ModelError(
                f"{repo} is not a local file, and Hugging Face has no such repository or denies "
                f"access to it (HTTP {status}); check the name, or {login}"
            ) from error
        wait = requested_wait(error)
        when = f"in {wait:.0f} seconds" if wait >= 1 else "later"
        raise UnreachableError(
            f"Hugging Face answered HTTP {status} for {repo}; try again {when}: a download resumes"
        ) from error
    except errors.HFValidationError as error:
        raise ModelError(f"{repo} is neither a file nor a valid repository name") from error
    except errors.OfflineModeIsEnabled as error:
        raise UnreachableError(
            f"{repo} is not in the cache, and HF_HUB_OFFLINE forbids a download"
        ) from error
    # The last two come from a proxy of a kind that the client lacks, or a page in place of JSON.
    except (httpx2.HTTPError, ImportError, ValueError) as error:
        raise UnreachableError(
            f"cannot reach Hugging Face for {repo} ({type(error).__name__}); check the network "
            "and any proxy, and run the command again: a download resumes"
        ) from error


class _Download:
    """The transfer of one file. It grows as a `.part` file, which a later run continues."""

    def __init__(self, url: str, path: Path, check_start: StartCheck | None = None) -> None:
        self._url = url
        self._path = path
        self._check_start = check_start
        self._next_check_bytes = _FIRST_CHECK_BYTES
        self._size, self._etag = with_retries(self._ask_size_and_etag, path.name)
        # The part is named for its contents, so that a changed file never continues an older one.
        key = hashlib.sha256((path.name + self._etag).encode()).hexdigest()[:16]
        self._part = path.with_name(f"{key}.part")
        self._part.touch()
        self._most_bytes = self._received

    @property
    def _received(self) -> int:
        return self._part.stat().st_size

    def run(self) -> None:
        needed = self._size - self._received
        free = shutil.disk_usage(self._part).free
        if needed > free:
            raise ModelError(
                f"{self._path.name} needs {human_size(needed)} of disk, "
                f"but only {human_size(free)} is free"
            )
        while self._received < self._size:
            with_retries(self._advance, self._path.name)
        if not self._is_intact():
            self._part.unlink()
            raise ModelError(f"{self._path.name} was damaged on the way; run the command again")
        self._run_start_check()
        self._part.replace(self._path)

    def _ask_size_and_etag(self) -> tuple[int, str]:
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        metadata = hub.get_hf_file_metadata(self._url, timeout=timeout)
        size = metadata.size
        if size is None and metadata.location != self._url:  # A mirror may only redirect.
            size = hub.get_hf_file_metadata(metadata.location, token=False, timeout=timeout).size
        if size is None:
            raise ModelError(f"the hub does not say how large {self._path.name} is")
        return size, metadata.etag or ""

    def _advance(self) -> None:
        """Make one request. It has failed only if it gained no bytes, however it ended."""
        failure: httpx2.TransportError = httpx2.ReadError("the transfer ended early")
        try:
            self._receive()
        except httpx2.TransportError as error:
            failure = error
        if self._received <= self._most_bytes:
            raise failure
        self._most_bytes = self._received

    def _receive(self) -> None:
        done = self._received
        headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
        if done or self._size > _RANGE_BYTES:
            last = min(done + _RANGE_BYTES, self._size) - 1
            headers["Range"] = f"bytes={done}-{last}"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with hub.get_session().stream(
            "GET", self._url, headers=headers, follow_redirects=True, timeout=timeout
        ) as response:
            hf_raise_for_status(response)
            if response.status_code != httpx2.codes.PARTIAL_CONTENT:  # It ignored the range.
                done = 0
            with (
                self._part.open("ab" if done else "wb") as file,
                progress(f"downloading {self._path.name}", self._size, done) as show,
            ):
                for chunk in response.iter_bytes():
                    done += file.write(chunk)
                    show(done)
                    if done > self._size:
                        return
                    if self._check_start and done >= self._next_check_bytes:
                        file.flush()
                        self._run_start_check()
                        self._next_check_bytes = 2 * done

    def _run_start_check(self) -> None:
        try:
            if self._check_start and self._check_start(self._part):
                self._check_start = None
        except ModelError:
            with suppress(OSError):
                self._part.unlink()
            raise

    def _is_intact(self) -> bool:
        if self._received != self._size:
            return False
        if not re.fullmatch("[0-9a-f]{64}", self._etag):  # Only a large file's ETag is its SHA-256.
            return True
        with self._part.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._etag
