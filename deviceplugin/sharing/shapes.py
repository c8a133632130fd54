"""Works out the wanted shapes from the config: the resource and the replicas of each GPU or MIG instance."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.model.atoms import Atom
from deviceplugin.model.inventory import TEGRA, Gpu, Inventory, MigInstance
from deviceplugin.model.sharing import Replication, Shapes, Share
from deviceplugin.settings.sharing import DOMAIN, is_resource_name
from deviceplugin.settings.table import Settings

_MAX_LIST_BYTES = 4 << 20  # gRPC's default, which the kubelet keeps
_BYTES_AROUND_AN_ID = 21  # framing, "Unhealthy" and a NUMA node


class _Part(Struct, frozen=True):
    """A GPU or MIG instance, with its share before any sharing rule applies."""

    gpu: Gpu
    instance: MigInstance | None
    share: Share

    @property
    def names(self) -> set[str]:
        """The names by which a sharing rule can select it."""
        if (part := self.instance) is None:
            return {self.gpu.id.lower(), self.gpu.index}
        return {part.uuid.lower(), part.index, f"mig-{self.gpu.id}/{part.gi}/{part.ci}".lower()}


def eligible(inventory: Inventory, settings: Settings) -> list[Gpu]:
    return [
        gpu
        for gpu in inventory.gpus
        if (inventory.platform != "tegra" or gpu.id == TEGRA) and not is_named(gpu, settings.exclude_devices)
    ]


def excluded(inventory: Inventory | None, settings: Settings) -> tuple[str, ...]:
    return tuple(gpu.id for gpu in (inventory.gpus if inventory else ()) if is_named(gpu, settings.exclude_devices))


def is_named(gpu: Gpu, names: Collection[str]) -> bool:
    return any(name in names for name in (gpu.id, gpu.uuid, gpu.index, gpu.pci))


def wanted_shapes(inventory: Inventory, settings: Settings) -> tuple[Shapes, list[str]]:
    """The shapes, and warnings. Raises where the config cannot be served on this hardware."""
    gpus = eligible(inventory, settings)
    warnings: list[str] = []
    if settings.mig_strategy == "single":
        _check_uniform([gpu for gpu in gpus if not gpu.fault])  # a lost GPU does not report its MIG mode
    if settings.mig_strategy != "none":
        empty = (gpu for gpu in gpus if gpu.mig_enabled and not gpu.instances)
        warnings += [f"GPU {gpu.index} has MIG on and no instance, so it offers nothing yet" for gpu in empty]
    if settings.mig_strategy == "mixed":
        nameless = (instance for gpu in gpus for instance in gpu.instances if not instance.profile)
        warnings += [f"{i.uuid} is not offered, because the driver does not tell its profile" for i in nameless]
    parts = [part for gpu in gpus for part in _parts(gpu, settings)]
    shares = {part.share.atom: part.share for part in parts}
    for rule in settings.sharing.replications:
        candidates = [part for part in parts if part.share.resource == rule.resource]
        unshared = [part for part in candidates if shares[part.share.atom].mode == "none"]
        if candidates and not unshared:
            warnings.append(f"sharing: a further entry for {rule.resource} has no effect, as earlier ones take it all")
        elif isinstance(rule.devices, tuple):
            absent = [name for name in rule.devices if not any(name in part.names for part in candidates)]
            warnings += [f"sharing: {rule.resource} has no device {name}" for name in absent]
            unshared = [part for part in unshared if part.names & set(rule.devices)]
        elif rule.devices:
            if rule.devices > len(unshared):
                warnings.append(
                    f"sharing: {rule.devices} of {rule.resource} are to be shared, and {len(unshared)} are left"
                )
            unshared = unshared[: rule.devices]
        shares |= {part.share.atom: _replicated(part, rule, settings) for part in unshared}
    shared = {share.resource for share in shares.values() if share.replicas}
    whole = {share.resource for share in shares.values() if not share.replicas}
    for name in sorted(shared & whole):
        warnings.append(f"{name} has shared and whole devices, so a pod may get either; set rename")
    if settings.sharing.replications and whole and not shared:
        warnings.append(f"sharing applies to nothing; the resources here are {', '.join(sorted(whole))}")
    _check_list_sizes(shares.values())
    return {gpu.id: tuple(shares[p.share.atom] for p in parts if p.gpu is gpu) for gpu in gpus}, warnings


def _parts(gpu: Gpu, settings: Settings) -> Iterator[_Part]:
    sharing = settings.sharing
    if settings.mig_strategy == "none" or not gpu.mig_enabled:
        resource = _renamed(gpu.name, sharing.gpu_names) or settings.resource_name
        yield _Part(gpu, None, Share(atom=gpu.id, device=gpu.id, resource=resource))
        return
    for instance in gpu.instances:
        by_profile = f"{DOMAIN}mig-{instance.profile.replace('+', '.')}"
        resource = settings.resource_name if settings.mig_strategy == "single" else by_profile
        resource = _renamed(instance.profile, sharing.mig_names) or resource
        if is_resource_name(resource):  # It is no valid name while the driver withholds the profile.
            where = Atom(gpu.id, instance.gi, instance.ci)
            yield _Part(gpu, instance, Share(atom=str(where), device=instance.uuid, resource=resource))


def _renamed(model: str | None, rules: tuple[tuple[str, str], ...]) -> str | None:
    def matches(pattern: str) -> bool:
        return re.fullmatch(".*".join(map(re.escape, re.split(r"\*+", pattern))), model or "") is not None

    return next((name for pattern, name in rules if matches(pattern)), None)


def _replicated(part: _Part, rule: Replication, settings: Settings) -> Share:
    sharing, gpu = settings.sharing, part.gpu
    resource = sharing.shared_name(rule)
    if not is_resource_name(resource):
        raise BadInputError(f"{resource} is longer than 63 characters", "choose a shorter name")
    if sharing.mode == "mps" and not gpu.remembered:  # A remembered GPU's MIG mode may be out of date.
        if gpu.mig_enabled:
            raise BadInputError(f"sharing.mps cannot share GPU {gpu.index}, which has MIG on", "use timeSlicing")
        most = 48 if (gpu.compute_capability or (7, 0)) >= (7, 0) else 16
        if rule.replicas > most:
            raise BadInputError(f"sharing.mps has {rule.replicas} replicas, and GPU {gpu.index} allows {most}")
    return replace(
        part.share, resource=resource, mode=sharing.mode, replicas=rule.replicas, one_at_a_time=sharing.one_at_a_time
    )


def _check_uniform(gpus: list[Gpu]) -> None:
    remedy = "make them alike, or use mig-strategy mixed"
    if len({gpu.mig_enabled for gpu in gpus}) > 1:
        raise GpuplugError("mig-strategy is single, but only some GPUs have MIG on", remedy)
    if len(profiles := sorted({instance.profile for gpu in gpus for instance in gpu.instances})) > 1:
        raise GpuplugError(f"mig-strategy is single, but the instances differ ({', '.join(profiles)})", remedy)


def _check_list_sizes(shares: Collection[Share]) -> None:
    sizes, counts = Counter[str](), Counter[str]()
    for share in shares:
        counts[share.resource] += share.replicas
        sizes[share.resource] += share.replicas * (len(f"{share.device}::{share.replicas}") + _BYTES_AROUND_AN_ID)
    for resource, size in sizes.items():
        if size > _MAX_LIST_BYTES:
            problem = f"{resource} would have {counts[resource]} replicas, a list of {size / (1 << 20):.1f} MiB"
            raise BadInputError(f"{problem}, and the kubelet receives at most 4 MiB", "use fewer replicas")
