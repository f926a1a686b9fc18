"""Expert profiles: JSON that gives, for each layer, each expert's uses in a row."""

import hashlib
import json
from pathlib import Path

from stretto.base.declarations import ForeignFile
from stretto.base.errors import InputError, ModelError
from stretto.base.files import atomic_path
from stretto.formats.model_file import ModelFile
from stretto.graph.program import Graph

PROFILE_VERSION = 1
MAX_BYTES = 64 << 20


class ForeignProfile(ForeignFile):
    """An expert profile in another program's format."""

    def expert_use(self, file: ModelFile, graph: Graph) -> list[list[float]]:
        """Each layer's uses of each expert for one token. A fault in the file is a ValueError."""
        raise NotImplementedError


def _routers(graph: Graph) -> str:
    """Quantisers leave routers alone, so a model's files share this and other models do not."""
    rows = (op.route.router.weight.slice(0, 1).values().tobytes() for op in graph.mixtures)
    return hashlib.sha256(b"".join(rows)).hexdigest()[:32]


def write_profile(
    path: Path, file: ModelFile, graph: Graph, use: list[list[float]], tokens: int
) -> None:
    profile = {
        "expert_profile_version": PROFILE_VERSION,
        "model": file.metadata.text("general.name", "") or file.path.name,
        "routers": _routers(graph),
        "tokens": tokens,
        "use": use,
    }
    with atomic_path(path) as temporary:
        temporary.write_text(json.dumps(profile) + "\n")


def read_profile(source: str | ForeignFile, file: ModelFile, graph: Graph) -> list[list[float]]:
    path = Path(str(source)).expanduser()

    def refusal(problem: str) -> InputError:
        message = f"the expert profile {path} {problem}; make one with `stretto calibrate`"
        return InputError(message, "moe_expert_profile")

    try:
        if isinstance(source, ForeignProfile):
            return source.expert_use(file, graph)
        with path.open("rb") as stored:
            data = stored.read(MAX_BYTES)
    except OSError as error:
        raise refusal(f"cannot be read ({error.strerror})") from error
    except ModelError as error:
        raise refusal("is damaged") from error
    except ValueError as error:
        raise refusal(str(error)) from error
    try:
        profile = json.loads(data)
    except (ValueError, RecursionError):
        profile = None
    if not isinstance(profile, dict) or "expert_profile_version" not in profile:
        raise refusal("is not one of Stretto's or the fork's, or is damaged")
    if profile["expert_profile_version"] != PROFILE_VERSION:
        raise refusal("is from a newer Stretto")
    if profile.get("routers") != _routers(graph):
        made_for = str(profile.get("model"))[:80]
        raise refusal(f"was made for another model ({made_for}) than {file.path.name}")
    use, sizes = profile.get("use"), [op.route.routing.experts for op in graph.mixtures]
    if not (
        isinstance(use, list)
        and [len(layer) if isinstance(layer, list) else 0 for layer in use] == sizes
        and all(type(n) in (int, float) and 0 <= n < 1e18 for layer in use for n in layer)
    ):
        raise refusal("lacks a number for some expert")
    return use
