"""The opaque configs of NVIDIA's driver, and which one a device gets."""

from collections.abc import Collection
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from deviceplugin.errors import GpuplugError
from deviceplugin.model.claims import (
    CONFIG_KINDS,
    Claim,
    DeviceConfig,
    DeviceType,
    MpsConfig,
    OpaqueConfig,
    without_subrequest,
)
from deviceplugin.parsing.quantities import parse_size
from deviceplugin.settings.gates import MPS, TIME_SLICING

_API_VERSION = "resource.nvidia.com/v1beta1"
_INTERVALS = ("Default", "Short", "Medium", "Long")
_GATES = {"TimeSlicing": TIME_SLICING, "MPS": MPS}
STRATEGY_GATES = frozenset(_GATES.values())
_LEAST_MEMORY = 1 << 20


class _Strict(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class _Mps(_Strict, frozen=True):
    default_active_thread_percentage: Annotated[int, Meta(ge=0, le=100)] | None = None
    default_pinned_device_memory_limit: str | int | None = None
    default_per_device_pinned_memory_limit: dict[str, str | int] | None = None
    multi_user: bool | None = None


class _TimeSlicing(_Strict, frozen=True):
    interval: str | None = None


class _MigSharing(_Strict, frozen=True):
    strategy: str = ""
    mps_config: _Mps | None = None


class _GpuSharing(_MigSharing, frozen=True):
    time_slicing_config: _TimeSlicing | None = None


class _Iommu(_Strict, frozen=True, rename={"backend_policy": "backendPolicy", "api_device": "enableAPIDevice"}):
    backend_policy: str | None = None
    api_device: bool | None = None


class _Config(_Strict, frozen=True, tag_field="kind"):
    api_version: Literal["resource.nvidia.com/v1beta1"]


class _GpuConfig(_Config, frozen=True, tag=CONFIG_KINDS["gpu"]):
    sharing: _GpuSharing | None = None


class _MigConfig(_Config, frozen=True, tag=CONFIG_KINDS["mig"]):
    sharing: _MigSharing | None = None


class _VfioConfig(_Config, frozen=True, tag=CONFIG_KINDS["vfio"]):
    iommu: _Iommu | None = None


_Parsed = _GpuConfig | _MigConfig | _VfioConfig


def config_for(claim: Claim, request: str, kind: DeviceType, gates: Collection[str]) -> tuple[int, DeviceConfig]:
    """The winning entry's number, counted from 1, and its meaning.

    The claim's entries win over its DeviceClass's, and a later entry wins over an earlier one.
    """
    entries = [(entry, _parse(entry)) for entry in sorted(claim.configs, key=lambda entry: entry.from_claim)]
    for number, (entry, parsed) in reversed(list(enumerate(entries, 1))):
        named = not {request, without_subrequest(request)}.isdisjoint(entry.requests)
        fits = entry.parameters["kind"] == CONFIG_KINDS[kind]
        # From Kubernetes 1.35 the scheduler names a class's requests in each of its configs, whatever their kind.
        if named and not fits and entry.from_claim:
            raise _refusal(entry, f"request {request} got a {kind} device, which takes a {CONFIG_KINDS[kind]}")
        if fits and (named or not entry.requests):
            try:
                return number, _meaning(parsed, gates)
            except GpuplugError as error:
                raise _refusal(entry, error.problem, error.remedy) from None
            except ValueError as error:  # from a quantity
                raise _refusal(entry, str(error)) from None
    return 0, DeviceConfig()


def _refusal(entry: OpaqueConfig, problem: str, remedy: str = "") -> GpuplugError:
    source = "claim" if entry.from_claim else "DeviceClass"
    return GpuplugError(f"the {source}'s config is wrong: {problem:.500}", remedy)


def _parse(entry: OpaqueConfig) -> _Parsed:
    try:
        parsed: _Parsed = msgspec.convert(entry.parameters, _Parsed)
    except msgspec.ValidationError as error:
        fields = entry.parameters if isinstance(entry.parameters, dict) else {}
        is_ours = fields.get("apiVersion") == _API_VERSION and fields.get("kind") in CONFIG_KINDS.values()
        allowed = f"allowed: apiVersion {_API_VERSION}, and the kinds {', '.join(CONFIG_KINDS.values())}"
        raise _refusal(entry, str(error), "" if is_ours else allowed) from None
    return parsed


def _word(name: str, value: str, allowed: Collection[str]) -> str:
    if value not in allowed:
        raise GpuplugError(f"{name} is {value!r:.80}", f"allowed: {', '.join(allowed)}")
    return value


def _meaning(parsed: _Parsed, gates: Collection[str]) -> DeviceConfig:
    if isinstance(parsed, _VfioConfig):
        iommu, policies = parsed.iommu or _Iommu(), ("LegacyOnly", "PreferIommuFD")
        policy = _word("iommu.backendPolicy", iommu.backend_policy or policies[0], policies)
        return DeviceConfig(iommufd=policy != policies[0], iommu_api=bool(iommu.api_device))
    if (sharing := parsed.sharing) is None:
        return DeviceConfig()
    strategy = _word("sharing.strategy", sharing.strategy, _GATES)
    if (gate := _GATES[strategy]) not in gates:
        raise GpuplugError(f"{strategy} is off on this node", f"run `gpuplug dra` with --feature-gates {gate}=true")
    slicing = sharing.time_slicing_config if isinstance(sharing, _GpuSharing) else None
    if strategy == "MPS":
        if slicing:
            raise GpuplugError("the strategy is MPS", "remove timeSlicingConfig")
        return DeviceConfig(mps=_mps(sharing.mps_config or _Mps()))
    if sharing.mps_config:
        raise GpuplugError(f"the strategy is {strategy}", "remove mpsConfig")
    if isinstance(parsed, _MigConfig):  # an instance is always time-sliced, and has no interval of its own
        return DeviceConfig()
    interval = _word("timeSlicingConfig.interval", (slicing or _TimeSlicing()).interval or _INTERVALS[0], _INTERVALS)
    return DeviceConfig(time_slice=_INTERVALS.index(interval))


def _mps(found: _Mps) -> MpsConfig:
    def memory(limit: str | int) -> int:
        if (size := parse_size(str(limit), "a pinned memory limit")) < _LEAST_MEMORY:
            raise GpuplugError(f"a pinned memory limit is {limit}", "allowed: 1Mi or more")
        return size

    default, by_device = found.default_pinned_device_memory_limit, found.default_per_device_pinned_memory_limit or {}
    return MpsConfig(
        found.default_active_thread_percentage,
        None if default is None else memory(default),
        tuple((key, memory(limit)) for key, limit in sorted(by_device.items())),
        bool(found.multi_user),
    )
