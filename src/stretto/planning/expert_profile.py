"""Expert profiles, which say how often each expert of a model is used.

`stretto calibrate` writes one as JSON, and the expert cache starts with its most used experts.
pydantic is imported only when a profile is used, so that other models load sooner.
"""

import hashlib
from pathlib import Path
from typing import Any, TypeAlias

from stretto.base.declarations import ForeignFile
from stretto.base.errors import InputError, ModelError
from stretto.base.files import read_text
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph

VERSION_KEY = "expert_profile_version"
PROFILE_VERSION = 1
MAX_BYTES = 64 << 20

# For each mixture-of-experts layer, each expert's expected uses for one token.
ExpertUse: TypeAlias = list[list[float]]
_MAX_USES = 1e18  # far from overflowing in the cache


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
    from stretto.base import documents

    profile = {
        VERSION_KEY: PROFILE_VERSION,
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
    from stretto.base import documents

    try:
        return documents.parse(read_text(path, MAX_BYTES), str(path))
    except InputError:
        return None


def _checked_use(profile: Any, file: ModelFile, graph: Graph) -> ExpertUse:
    from stretto.base import documents

    if not isinstance(profile, dict) or VERSION_KEY not in profile:
        raise ValueError("is not one of Stretto's or the fork's, or is damaged")
    if profile[VERSION_KEY] != PROFILE_VERSION:
        raise ValueError("is from a newer Stretto")
    if profile.get("routers") != _router_digest(graph):
        made_for = str(profile.get("model"))[:80]
        raise ValueError(f"was made for another model ({made_for}) than {file.path.name}")
    try:
        use = documents.validate(list[list[documents.Amount]], profile.get("use"), "use")
    except InputError:
        use = []
    is_whole = list(map(len, use)) == [op.route.routing.experts for op in graph.mixtures]
    if not is_whole or max(map(max, use), default=0) >= _MAX_USES:
        raise ValueError("lacks a number for some expert")
    return use
