"""Names that spell out Hugging Face: `hf.co/owner/repo[:QUANT]`, and URLs from its web pages."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from stretto.base.errors import ModelError
from stretto.store.gguf_names import quant_of
from stretto.store.library import QUANT_NAME, REPOSITORY_NAME

_ADDRESS = re.compile(
    r"(?:https?://)?(?:www\.)?(?:hf|huggingface)\.co/([^?#\s]*)\S*", re.IGNORECASE
)
_OTHER_KINDS = ("collections", "datasets", "spaces")


@dataclass(frozen=True)
class HubName:
    """A repository, and perhaps which of its models is meant."""

    repository: str
    quant: str | None = None
    file: str | None = None  # a GGUF file's path within the repository


def hub_name(text: str) -> HubName | None:
    """Read a name that begins with the hub's host. Return None for any other name."""
    match = _ADDRESS.fullmatch(text)
    if not match:
        return None
    parts = unquote(match[1]).strip("/").split("/")
    repository, _, tag = "/".join(parts[:2]).partition(":")
    is_valid = REPOSITORY_NAME.fullmatch(repository) and (not tag or QUANT_NAME.fullmatch(tag))
    if not is_valid or parts[0] in _OTHER_KINDS or ".." in parts:
        raise ModelError(f"{text!r:.200} names no model; write hf.co/owner/repo[:QUANT]")
    match parts[2:]:
        case []:
            return HubName(repository, None if tag in ("", "latest") else tag.upper())
        case ["tree", "main"]:
            return HubName(repository)
        case ["tree", "main", folder] if QUANT_NAME.fullmatch(folder):
            return HubName(repository, folder.upper())
        case ["blob" | "resolve", "main", *folders, name]:
            file = "/".join([*folders, name])
            if quant := quant_of(file):
                return HubName(repository, quant, file)
            if not folders and name.endswith((".safetensors", ".json", ".md")):
                return HubName(repository)
            raise ModelError(f"{file} in {repository} is not a model; name a model's .gguf file")
        case ["tree" | "blob" | "resolve", revision, *_] if revision != "main":
            raise ModelError(
                f"{text!r:.200} names the revision {revision[:40]}, and Stretto downloads only "
                "main; download that file and name its path"
            )
    raise ModelError(f"{text!r:.200} is neither a repository nor a file; name hf.co/{repository}")
