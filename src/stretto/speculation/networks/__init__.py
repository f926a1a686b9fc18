"""Drafters that run a neural network. models/drafters has the networks themselves."""

from stretto.models.drafters.network import Kind
from stretto.speculation.networks.base import NetworkDrafter
from stretto.speculation.networks.block import BlockDrafter
from stretto.speculation.networks.chain import AssistantDrafter, ChainDrafter, HeadDrafter
from stretto.speculation.networks.eagle import EagleDrafter

DRAFTERS: dict[Kind, type[NetworkDrafter]] = {
    Kind.SIMPLE: ChainDrafter,
    Kind.HEAD: HeadDrafter,
    Kind.ASSISTANT: AssistantDrafter,
    Kind.BLOCK: BlockDrafter,
    Kind.EAGLE: EagleDrafter,
}
