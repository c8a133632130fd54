"""Lets go of the driver while the GPU Operator's labels ask its clients to.

The operator evicts the pods itself, and unloads the module as soon as they are gone. So NVML is closed at once, and not
when the hold is bound. The hold only keeps new pods off, and since a move needs NVML, it usually never binds.
"""

from msgspec.structs import replace

from deviceplugin.agent.planner.draft import Draft
from deviceplugin.agent.planner.maintenance.own_holds import own_hold, requested
from deviceplugin.model.assignments import Action, Assignment
from deviceplugin.model.evidence import Unknown, known_or
from deviceplugin.model.maintenance import OPERATOR_LABELS

_HOLD = "gpuplug.driver"
_PAUSED = "paused-for-"


def request(draft: Draft) -> list[Assignment]:
    observed = draft.observed
    if isinstance(observed.node_labels, Unknown):
        holds = requested(draft, Action.MAINTAIN)
    else:
        paused = (label for label in OPERATOR_LABELS if _PAUSED in observed.node_labels.get(label, ""))
        label, gpus = next(paused, None), [gpu.id for gpu in observed.gpus]
        if not (label and gpus):
            return []
        hold = own_hold(_HOLD, Action.MAINTAIN, gpus, evict=False, reason=f"the GPU Operator has paused {label}")
        holds = [replace(hold, cordon=True)]
    # Stopping MPS and undoing a claim's changes need NVML, and the operator would wait for those pods for ever.
    has_changes = any(claim.changes for claim in known_or(observed.prepared, ()))
    draft.close_nvml = bool(holds) and not (observed.job or has_changes or known_or(observed.mps, ()))
    return holds
