"""Expert profiles, which say how often each expert of a model is used.

`stretto calibrate` writes one as JSON, and the expert cache starts with its most used experts.
"""

import hashlib
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import Field

from stretto.base import documents
from stretto.base.declarations import ForeignFile
from stretto.base.errors import InputError, ModelError
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph

PROFILE_VERSION = documents.Version("expert_profile_version", 1)
MAX_BYTES = 64 << 20

# For each mixture-of-experts layer, each expert's expected uses for one token.
ExpertUse: TypeAlias = list[list[float]]
_Uses = Annotated[float, Field(strict=True, ge=0, lt=1e18)]  # far from overflowing in the cache


class ForeignProfile(ForeignFile):
    """An expert profile in another program's format."""

    def expert_use(self, file: ModelFile, graph: Graph) -> ExpertUse:
        """Read the profile. A `ValueError` completes the sentence "the expert profile ..."."""
        raise NotImplementedError


def _router_digest(graph: Graph) -> str:
    """What identifies a model. Quantisers leave routers alone, so all of its files share it."""
    rows = (op.route.router.weight.slice(0, 1).values().tobytes() for op in graph.mixtures)
    return hashlib.sha256(b"".join(rows)).hexdigest()[:32]


def write_profile(path: Path, file: ModelFile, graph: Graph, use: ExpertUse, tokens: int) -> None:
    profile = {
        PROFILE_VERSION.key: PROFILE_VERSION.newest,
        "model": file.metadata.text("general.name", "") or file.path.name,
        "routers": _router_digest(graph),
        "tokens": tokens,
        "use": use,
    }
    documents.write_json(path, profile, indent=None)


def read_profile(source: str | ForeignFile, file: ModelFile, graph: Graph) -> ExpertUse:
    """Read a profile, and refuse it unless it is whole and was made for this model."""
    path = Path(str(source)).expanduser()
    try:
        if isinstance(source, ForeignProfile):
            return source.expert_use(file, graph)
        return _checked_use(_read_json(path), file, graph)
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except ModelError:
        problem = "is damaged"
    except ValueError as error:
        problem = str(error)
    message = f"the expert profile {path} {problem}; make one with `stretto calibrate`"
    raise InputError(message, "moe_expert_profile")


def _read_json(path: Path) -> Any:
    """The file's data, or None if it is not JSON."""
    with path.open("rb") as stored:
        text = stored.read(MAX_BYTES).decode("utf-8-sig", errors="replace")
    try:
        return documents.parse(text, str(path))
    except InputError:
        return None


def _checked_use(profile: Any, file: ModelFile, graph: Graph) -> ExpertUse:
    if not isinstance(profile, dict) or PROFILE_VERSION.key not in profile:
        raise ValueError("is not one of Stretto's or the fork's, or is damaged")
    if profile[PROFILE_VERSION.key] != PROFILE_VERSION.newest:
        raise ValueError("is from a newer Stretto")
    if profile.get("routers") != _router_digest(graph):
        made_for = str(profile.get("model"))[:80]
        raise ValueError(f"was made for another model ({made_for}) than {file.path.name}")
    try:
        use = documents.validate(list[list[_Uses]], profile.get("use"), "use")
    except InputError:
        use = []
    if list(map(len, use)) != [op.route.routing.experts for op in graph.mixtures]:
        raise ValueError("lacks a number for some expert")
    return use
