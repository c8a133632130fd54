"""Node labels, with the names and values of NVIDIA's feature discovery."""

import re
from collections import Counter
from collections.abc import Iterator

from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.model.sharing import Shapes, Share
from deviceplugin.settings.sharing import DOMAIN
from deviceplugin.settings.table import Settings
from deviceplugin.sharing.shapes import eligible

_FAMILIES = {1: "tesla", 2: "fermi", 3: "kepler", 5: "maxwell", 6: "pascal", 9: "hopper", 13: "rubin"}
_FAMILIES |= {10: "blackwell", 12: "blackwell"}
_MODES = {"0x030000": "graphics", "0x030200": "compute"}
_MAX_LENGTH = 63
_KEY = re.compile(r"[A-Za-z0-9_.-]{1,63}")

_Pairs = Iterator[tuple[str, object]]


def label_value(text: str, suffix: str = "") -> str:
    """Cleans a text as NVIDIA does. One that is too long is cut before its suffix, which carries the meaning."""
    cleaned = "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", text).split())
    suffix = re.sub(r"[^A-Za-z0-9_.-]", ".", suffix)
    return (cleaned[: _MAX_LENGTH - len(suffix)] + suffix).strip("-_.")


def labels(inventory: Inventory, shapes: Shapes, settings: Settings) -> dict[str, str]:
    """Of the GPUs that `shapes` names. With several models, the labels describe the commonest.

    Missing GPUs count only while no other is there. One that hangs is still there.
    """
    named = [gpu for gpu in inventory.gpus if gpu.id in shapes]
    gpus = [gpu for gpu in named if gpu.timed_out or not gpu.missing] or named
    pairs = [*_node(inventory, gpus, settings), *_gpus(gpus, shapes, settings), *_instances(gpus, shapes, settings)]
    return {DOMAIN + key: label_value(_text(v)) for key, v in pairs if v is not None and _KEY.fullmatch(key)}


def unserved_labels(inventory: Inventory, settings: Settings) -> dict[str, str]:
    """Of GPUs on which the config cannot be served, so that they have no shape."""
    return labels(inventory, {gpu.id: () for gpu in eligible(inventory, settings)}, settings)


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _node(inventory: Inventory, gpus: list[Gpu], settings: Settings) -> _Pairs:
    yield "gpu.machine", label_value(inventory.machine) or "unknown"
    if version := inventory.driver_version:
        major, minor, revision = [*version.split("."), "", ""][:3]
        for name, value in {"major": major, "minor": minor, "revision": revision, "full": version}.items():
            yield f"cuda.driver-version.{name}", value
        yield from {"cuda.driver.major": major, "cuda.driver.minor": minor, "cuda.driver.rev": revision}.items()
    if version := inventory.cuda_version:
        yield "cuda.runtime-version.full", version
        for name, value in zip(("major", "minor"), version.split("."), strict=True):
            yield from ((f"cuda.runtime-version.{name}", value), (f"cuda.runtime.{name}", value))
    yield "mig.capable", any(gpu.mig_capable for gpu in gpus)
    yield "mps.capable", settings.sharing.mode == "mps"
    yield "mig.strategy", None if settings.mig_strategy == "none" else settings.mig_strategy
    yield "vgpu.present", any(gpu.virtual for gpu in gpus)
    modes = {_MODES.get(gpu.pci_class or "", "unknown") for gpu in gpus}
    yield "gpu.mode", modes.pop() if len(modes) == 1 else "unknown"
    cliques = {gpu.clique for gpu in gpus if gpu.clique}
    yield "gpu.clique", cliques.pop() if len(cliques) == 1 else None


def _family(major: int, minor: int) -> str:
    if major == 7:
        return "volta" if minor < 5 else "turing"
    if major == 8:
        return "ampere" if minor < 9 else "ada-lovelace"
    return _FAMILIES.get(major, "undefined")


def _resource(prefix: str, model: str, suffix: str, shares: list[Share], settings: Settings) -> _Pairs:
    shared = next((share for share in shares if share.replicas), None)
    keeps_its_name = shared and any(rule.resource == shared.resource for rule in settings.sharing.replications)
    yield f"{prefix}.product", label_value(model, suffix + ("-SHARED" if keeps_its_name else ""))
    yield f"{prefix}.replicas", shared.replicas if shared else min(len(shares), 1)
    yield f"{prefix}.sharing-strategy", shared.mode if shared else "none"


def _gpus(gpus: list[Gpu], shapes: Shapes, settings: Settings) -> _Pairs:
    if not gpus:
        return
    model, count = Counter(gpu.name for gpu in gpus).most_common(1)[0]
    alike = [gpu for gpu in gpus if gpu.name == model]
    whole = [share for gpu in alike if not gpu.mig_enabled for share in shapes[gpu.id]]
    yield from _resource("gpu", model or "unknown", "", whole, settings)
    yield "gpu.count", count
    yield "gpu.memory", alike[0].memory_bytes and alike[0].memory_bytes >> 20
    if capability := alike[0].compute_capability:
        yield from zip(("gpu.compute.major", "gpu.compute.minor"), capability, strict=True)
        yield "gpu.family", _family(*capability)


def _instances(gpus: list[Gpu], shapes: Shapes, settings: Settings) -> _Pairs:
    split = [gpu for gpu in gpus if gpu.mig_enabled]
    if settings.mig_strategy == "none" or not split:
        return
    by_profile: dict[str, list[tuple[Gpu, MigInstance]]] = {}
    for gpu in split:
        for instance in gpu.instances:
            by_profile.setdefault(instance.profile, []).append((gpu, instance))
    single = settings.mig_strategy == "single"
    if single and (len(by_profile) != 1 or not all(gpu.instances for gpu in gpus)):
        yield "gpu.product", label_value(split[0].name or "", "-MIG-INVALID")
        yield from {"gpu.count": 0, "gpu.replicas": 0, "gpu.memory": 0, "gpu.sharing-strategy": ""}.items()
        return
    for profile, members in by_profile.items():
        if not (profile or single):  # The driver withholds the profile, so there is no such resource either.
            continue
        prefix = "gpu" if single else f"mig-{profile.replace('+', '.')}"
        shares = [share for gpu, instance in members for share in shapes[gpu.id] if share.device == instance.uuid]
        gpu, instance = members[0]
        yield from _resource(prefix, gpu.name or "", f"-MIG-{profile}", shares, settings)
        yield f"{prefix}.count", len(members)
        yield from ((f"{prefix}.{name}", value) for name, value in instance.attributes)
