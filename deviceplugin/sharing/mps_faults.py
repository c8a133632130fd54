"""The faults that MPS adds to a GPU's own."""

from deviceplugin.model.atoms import Atom
from deviceplugin.model.evidence import Unknown
from deviceplugin.model.owners import Owners
from deviceplugin.model.sharing import Shapes
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.mps_files import mps_gpus, mps_status

_NO_MPS = "its MPS daemon is not running; it returns once `gpuplug mps` has started one"
_STILL_MPS = "it is still in MPS's compute mode; it returns once `gpuplug mps` has restored the earlier one"


def mps_faults(shapes: Shapes, settings: Settings, owners: Owners) -> dict[Atom, str]:
    """MPS replicas need their daemon, and any other shape needs it gone, with its exclusive compute mode."""
    on_mps = {gpu for gpu, shape in shapes.items() if any(share.mode == "mps" for share in shape)}
    recorded = mps_gpus(settings)
    faults = dict.fromkeys(on_mps.difference(mps_status(settings).running if on_mps else ()), _NO_MPS)
    if not isinstance(recorded, Unknown):
        faults |= dict.fromkeys((recorded & shapes.keys()) - on_mps, _STILL_MPS)
    return {Atom(gpu): why for gpu, why in sorted(faults.items()) if owners.may_offer(Atom(gpu))}
