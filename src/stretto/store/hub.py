"""Hugging Face repositories. The hub's client cannot resume across runs, so transfers are ours."""

import hashlib
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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

_ATTEMPTS_WITHOUT_PROGRESS = 3
_RANGE_BYTES = 8 << 30  # The hub's servers refuse to send the largest files in one piece.


class UnreachableError(ModelError):
    pass


@contextmanager
def _explained(repo: str) -> Iterator[None]:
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
        raise UnreachableError(
            f"Hugging Face answered HTTP {status} for {repo}; try again"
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


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    files: list[str]
    is_whole: bool = True  # whether `files` lists all that it has

    @staticmethod
    def look_up(name: str) -> "Repository":
        with _explained(name):
            info = hub.model_info(name, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        return Repository(name, info.sha or "main", [f.rfilename for f in info.siblings or []])

    @staticmethod
    def from_hub_cache(name: str) -> "Repository | None":
        """What other programs have already downloaded, for use without a network."""
        with _explained(name):
            home = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        if not (main := home / "refs" / "main").is_file():
            return None
        folder = home / "snapshots" / main.read_text(errors="replace").strip()
        files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
        return Repository(name, folder.name, files, is_whole=False)

    def fetch(self, file: str, folder: Path) -> Path:
        """The file where the hub's own cache has it, or else downloaded into `folder`."""
        shared = hub.try_to_load_from_cache(self.name, file, revision=self.revision)
        if isinstance(shared, str):
            return Path(shared)
        path = folder / re.sub(r"[\\:]", "_", PurePosixPath(file).name)
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with _explained(self.name):
                _download(hub.hf_hub_url(self.name, file, revision=self.revision), path)
        return path


def _download(url: str, path: Path) -> None:
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    facts = hub.get_hf_file_metadata(url, timeout=timeout)
    size, etag = facts.size, facts.etag or ""
    if size is None and facts.location != url:  # A mirror may only say where the file is.
        size = hub.get_hf_file_metadata(facts.location, token=False, timeout=timeout).size
    if size is None:
        raise ModelError(f"the hub does not say how large {path.name} is")
    # Named for its content, so that a changed file never continues an older one.
    part = path.with_name(f"{hashlib.sha256((path.name + etag).encode()).hexdigest()[:16]}.part")
    part.touch()
    if (missing := size - part.stat().st_size) > (free := shutil.disk_usage(part).free):
        raise ModelError(
            f"{path.name} needs {human_size(missing)} of disk; {human_size(free)} is free"
        )
    failures = 0
    while (before := part.stat().st_size) < size:
        try:
            _append(url, part, size, path.name)
            problem: Exception = httpx2.ReadError("the transfer ended early")
        except httpx2.TransportError as error:
            problem = error
        failures = 0 if part.stat().st_size > before else failures + 1
        if failures == _ATTEMPTS_WITHOUT_PROGRESS:
            raise problem
    with part.open("rb") as file:
        is_hash = re.fullmatch("[0-9a-f]{64}", etag)
        intact = not is_hash or hashlib.file_digest(file, "sha256").hexdigest() == etag
    if not intact or part.stat().st_size != size:
        part.unlink()
        raise ModelError(f"{path.name} was damaged on the way; run the command again")
    part.replace(path)


def _append(url: str, part: Path, size: int, name: str) -> None:
    done = part.stat().st_size
    headers = {**build_hf_headers(), "Accept-Encoding": "identity"}
    if done or size > _RANGE_BYTES:
        headers["Range"] = f"bytes={done}-{min(done + _RANGE_BYTES, size) - 1}"
    with hub.get_session().stream(
        "GET",
        url,
        headers=headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    ) as response:
        hf_raise_for_status(response)
        done = done if response.status_code == 206 else 0  # A server may ignore the range.
        with (
            part.open("ab" if done else "wb") as file,
            progress(f"downloading {name}", size, done) as show,
        ):
            for chunk in response.iter_bytes():
                show(done := done + file.write(chunk))
                if done > size:
                    return
