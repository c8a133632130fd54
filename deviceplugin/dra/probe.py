"""Finds out by dry runs which DRA features the cluster has."""

from http import HTTPStatus

from msgspec.structs import replace

from deviceplugin.dra.policy.features import Features
from deviceplugin.dra.policy.shares import may_meet_placeholders
from deviceplugin.dra.policy.slices import quantities
from deviceplugin.kube.client import ApiError, Client
from deviceplugin.kube.device_classes import device_classes
from deviceplugin.kube.resources import ResourceSlices, server_version
from deviceplugin.model.claims import Json
from deviceplugin.parsing.versions import kubernetes_version
from deviceplugin.settings.gates import DYNAMIC_MIG, HEALTH_TAINTS, PASSTHROUGH, SHARES

_COUNTERS = {"sharedCounters": [{"name": "set", "counters": quantities({"one": 1})}]}
_CONSUMER = {"consumesCounters": [{"counterSet": "set", "counters": quantities({"one": 1})}]}
_TAINTED = {"taints": [{"key": "probe", "effect": "NoSchedule"}]}
_INVALID = 422
_NEEDS_PLACEHOLDERS = (1, 34)


def probe(client: Client, slices: ResourceSlices, node: str, features: Features) -> Features:
    def keeps(device: Json | None, more: Json | None = None) -> bool:
        devices = {"devices": [{"name": "probe", **device}]} if device else {}
        return slices.would_keep({"nodeName": node, **devices, **(more or {})})

    if features.gates & {DYNAMIC_MIG, PASSTHROUGH}:
        try:
            features = replace(features, counters="together" if keeps(_CONSUMER, _COUNTERS) else "dropped")
        except ApiError as error:
            if error.code != _INVALID:
                raise
            features = replace(features, counters="apart" if keeps(None, _COUNTERS) else "dropped")
    taints = HEALTH_TAINTS in features.gates and keeps(_TAINTED)
    sharing = SHARES in features.gates and keeps({"allowMultipleAllocations": True})
    features = replace(features, taints=taints, sharing=sharing, share_layout="one slice")
    # No API tells the scheduler's version, so the server's stands in for it.
    if sharing and kubernetes_version(server_version(client)) == _NEEDS_PLACEHOLDERS:
        return replace(features, share_layout="behind placeholders" if _allows_placeholders(client) else "a slice each")
    return features


def _allows_placeholders(client: Client) -> bool:
    try:
        return not any(may_meet_placeholders(one.spec.selectors) for one in device_classes(client))
    except ApiError as error:
        if error.code != HTTPStatus.FORBIDDEN:  # as under the roles of the first release
            raise
        return False
