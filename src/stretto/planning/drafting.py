"""Which drafter network a model gets for speculative decoding."""

from stretto.base.errors import InputError
from stretto.base.settings import SpeculationSettings
from stretto.formats.model_file import ModelFile
from stretto.models.drafters import heads, network_for
from stretto.models.drafters.network import Network
from stretto.models.family import find_family
from stretto.planning.siblings import siblings
from stretto.store.known_drafters import known_drafter
from stretto.store.opening import open_text_model
from stretto.store.resolve import resolve


def choose_network(
    file: ModelFile, settings: SpeculationSettings, *, offline: bool
) -> Network | None:
    """The drafter network, or None if the settings and the file name none.

    `--spec-type auto` takes the drafter that `-md` names, or else the file's own MTP head.
    Without either, siblings.py may add a drafter to the finished plan.
    """
    is_auto = "auto" in settings.spec_types
    requested = next((name for name in settings.spec_types if name.startswith("draft-")), None)
    if not (is_auto or requested):
        return None
    wants_head = requested == "draft-mtp"

    if not settings.model_draft:
        if wants_head or (is_auto and heads.has_head(file)):
            return heads.next_token(file, file)
        if requested:
            message = f"--spec-type {requested} needs a drafter; name it with -md"
            raise InputError(message, "spec_type")
        return None

    draft_file = open_text_model(resolve(settings.model_draft, offline=offline))
    network = network_for(file, draft_file, settings.draft_swa, wants_head=wants_head)
    actual = network.kind.spec_type
    if requested and requested != actual:
        message = f"{draft_file.path.name} is a drafter for --spec-type {actual}, not {requested}"
        raise InputError(message, "spec_type")
    return network


def drafter_advice(name: str, file: ModelFile) -> str | None:
    """A sentence that names a published drafter for a model, unless it has a drafter already."""
    known = known_drafter(name)
    is_decoder = find_family(file.metadata.text("general.architecture")) is not None
    if not (known and is_decoder) or heads.has_head(file):
        return None
    if not known.is_sibling:
        return f"a published head may make this model faster: add `-md {known.name}`"
    if next(siblings(file), None):
        return None
    return f"a small model can make this one faster, with no flag: `stretto pull {known.name}`"
