"""The commands that the stand-in for `nvidia-smi` takes."""

from pathlib import Path

from deviceplugin.errors import GpuplugError
from deviceplugin.model.inventory import pci_address
from deviceplugin.simulation import driver, smi
from deviceplugin.simulation.machine import Card, Machine, SharedState
from deviceplugin.simulation.tree import changing

_RESET_CALL = "nvidia-smi/reset"


def run(root: Path, arguments: list[str]) -> str | None:
    """Returns the error message, if it fails."""
    try:
        _run(SharedState(root), arguments)
    except GpuplugError as error:
        return str(error)
    return None


def _run(state: SharedState, arguments: list[str]) -> None:
    match arguments:
        case ["-L"]:
            print(smi.listing(state.read()))
        case ["-q", "-x"]:
            print(smi.report(state.read()))
        case ["-i", name, "--query-gpu=persistence_mode", "--format=csv,noheader"]:
            print("Enabled" if _card(state.read(), name).persistent else "Disabled")
        case ["-i", name, "-pm", "0" | "1" as mode]:
            with changing(state) as machine:
                _card(machine, name).persistent = mode == "1"
        case ["compute-policy", "-i", name, "--set-timeslice", "0" | "1" | "2" | "3" as level]:
            with changing(state) as machine:
                card = _card(machine, name)
                if card.mig is not None:
                    raise GpuplugError("Failed to set timeslice policy: Not Supported")
                card.time_slice = int(level)
        case ["--gpu-reset", "-i", names]:
            _reset(state, names.split(","))
        case _:
            raise GpuplugError(f"the simulation does not know {arguments}")


def _card(machine: Machine, name: str) -> Card:
    if not machine.driver_loaded:
        raise GpuplugError("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver")
    for card in filter(driver.is_attached, machine.gpus):
        if name in (card.uuid, card.pci and pci_address(card.pci)):
            return card
    raise GpuplugError("Unable to determine the device handle")


def _reset(state: SharedState, names: list[str]) -> None:
    if isinstance(code := state.read().troubled_calls.get(_RESET_CALL), int):
        raise GpuplugError(f"GPU Reset failed with error {code}")
    state.stall(_RESET_CALL, "before")
    with changing(state) as machine:
        cards = [_card(machine, name) for name in names]
        if refusal := driver.why_no_reset(machine, state, cards):
            raise GpuplugError(refusal)
        for card in cards:
            driver.reset(card)
    state.stall(_RESET_CALL, "after")
