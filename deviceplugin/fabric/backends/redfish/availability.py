"""Decides whether a resource block is ours to take. `Unused` alone says only that no system has it now."""

from typing import Literal

from deviceplugin.fabric.backends.redfish.schema import Block, Processor

# Any other state keeps a block from being offered, so that one from a later schema is not taken for free.
_READY_STATES = (None, "Enabled", "Qualified")
# A card that no system has may well be on standby or off, so its own state counts only if it names work under way.
_WORKING_STATES = ("Updating", "InTest", "Quiesced", "Deferring", "Starting")


def state_of(block: Block, card: Processor, own_client: str) -> Literal["free", "attached", "busy", "failed"]:
    if block.fault:
        return "failed"
    if block.state in ("Composed", "ComposedAndAvailable") and len(block.holders) == 1:
        return "attached"
    return "busy" if why_not_free(block, card, own_client) else "free"


def why_not_free(block: Block, card: Processor, own_client: str) -> str:
    """The words follow "it is". They are empty for a block that may be attached."""
    composition = block.composition_status
    if block.fault:
        return block.fault
    if block.state != "Unused" or composition.reserved:
        return f"taken by {block.holders[0].path if block.holders else 'another client'}"
    if composition.number_of_compositions or block.pool == "Active" or block.links.consuming_resource_blocks:
        return "part of another composition"
    return restriction(block, card, own_client)


def restriction(block: Block, card: Processor, own_client: str) -> str:
    """Those reasons of `why_not_free` that a detach does not end."""
    if block.client and block.client != own_client:
        return f"assigned to the client {block.client!r:.80}, while redfish.client is {own_client!r}"
    if block.status and block.status.state not in _READY_STATES:
        return f"in the state {block.status.state!r:.80}"
    return card_restriction(card)


def card_restriction(card: Processor) -> str:
    if card.status and card.status.is_critical:
        return "a card in critical health"
    return f"a card in the state {card.status.state!r}" if card.status and card.status.state in _WORKING_STATES else ""
