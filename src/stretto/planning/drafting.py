"""Which drafter a model gets."""

from stretto.base.errors import InputError
from stretto.base.settings import Settings, SpeculationSettings
from stretto.formats.model_file import ModelFile, open_model
from stretto.models.drafters import heads, network_for
from stretto.models.drafters.network import Kind, Network
from stretto.store.resolve import resolve


def choose_network(file: ModelFile, settings: Settings) -> Network | None:
    """`auto` takes the one that the user names, or else a head that the file carries."""
    is_auto, named = "auto" in settings.speculation.spec_types, settings.speculation.model_draft
    asked = next(
        (name for name in settings.speculation.spec_types if name.startswith("draft-")), None
    )
    if not (is_auto or asked):
        return None
    if not named:
        if asked == "draft-mtp" or (is_auto and heads.has_head(file)):
            return heads.next_token(file, file)
        if asked:
            raise InputError(f"--spec-type {asked} needs a drafter; name it with -md", "spec_type")
        return None
    other = open_model(resolve(named, offline=settings.source.offline))
    network = network_for(
        file, other, settings.speculation.draft_swa, wants_head=asked == "draft-mtp"
    )
    if asked not in (None, found := network.kind.spec_type):
        raise InputError(
            f"{other.path.name} is a drafter for --spec-type {found}, not {asked}", "spec_type"
        )
    return network


def idle_settings(network: Network | None, settings: SpeculationSettings) -> dict[str, str]:
    """Those that have no effect, with the reason."""
    idle = {}
    if not (network and network.kind is Kind.BLOCK):
        idle["draft_swa"] = "there is no block drafter"
    if not network:
        names = ("model_draft", "spec_draft_p_min", "spec_lookup_chain")
        idle |= dict.fromkeys(names, "no network drafts")
    if "none" in settings.spec_types:
        sizes = ("ddtree_budget", "verify_width", "spec_draft_n_max", "spec_lookup_chain_min")
        idle |= dict.fromkeys(sizes, "--spec-type is none")
    return idle
