"""The kubelet's calls, answered from memory."""

import logging
import threading
import uuid
from collections.abc import Callable, Iterator

import grpc

from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.kubelet.channel import Meter, timed
from deviceplugin.plugin.policy.answer import NotOfferedError, answer
from deviceplugin.plugin.policy.offer import Resource
from deviceplugin.plugin.policy.preference import Preference

log = logging.getLogger(__name__)

OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)
_REPEAT_SECONDS = 1


class Service:
    """The gRPC handlers of one resource, for one attempt of its endpoint."""

    def __init__(self, resource: Resource, on_stream_change: Callable[[], None], on_listed: Callable[[], None]) -> None:
        self._on_listed = on_listed
        self.streams = 0
        self.lost_stream = False
        self._on_stream_change = on_stream_change
        self._changed = threading.Condition()
        self._resource = resource
        self._preference = Preference(resource)

    def update(self, resource: Resource) -> None:
        with self._changed:
            if resource != self._resource:
                self._resource, self._preference = resource, Preference(resource)
                self._changed.notify_all()

    def handler(self, meter: Meter | None) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        return grpc.method_handlers_generic_handler(
            "v1beta1.DevicePlugin",
            {
                "GetDevicePluginOptions": unary(lambda *_: OPTIONS.SerializeToString()),
                "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch),
                "GetPreferredAllocation": unary(timed(self._prefer, "GetPreferredAllocation", meter)),
                "Allocate": unary(timed(self._allocate, "Allocate", meter)),
                "PreStartContainer": unary(lambda *_: b""),
            },
        )

    def _list_and_watch(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Sends each change twice.

        The kubelet writes its checkpoint after every list. If two resources change together, the write with the older
        content can land last, and the agent would wait for ever for a withdrawal to show there.
        """
        self._count_stream(+1)
        if not context.add_callback(lambda: self._count_stream(-1)):
            self._count_stream(-1)  # The stream has ended already.
        resource, sent, repeat_after = None, None, None
        while True:
            with self._changed:
                in_time = True
                while in_time and context.is_active() and self._resource is resource:
                    in_time = self._changed.wait(repeat_after)
                resource = self._resource
            if not context.is_active():
                return
            # This is outside the lock, because thousands of replicas take milliseconds.
            if (listing := _listing(resource)) != sent or not in_time:
                repeat_after = None if sent in (None, listing) else _REPEAT_SECONDS
                sent = listing
                yield listing
                self._on_listed()

    def _count_stream(self, change: int) -> None:
        with self._changed:
            self.streams += change
            self.lost_stream |= change < 0
            self._changed.notify_all()
        self._on_stream_change()

    def _prefer(self, data: bytes, _context: grpc.ServicerContext) -> bytes:
        preference, response = self._preference, api.PreferredAllocationResponse()
        for request in api.PreferredAllocationRequest.FromString(data).container_requests:
            ids = preference.choose(
                request.available_deviceIDs[:], request.must_include_deviceIDs, request.allocation_size
            )
            response.container_responses.add(deviceIDs=ids)
        return response.SerializeToString()

    def _allocate(self, data: bytes, context: grpc.ServicerContext) -> bytes:
        resource, response = self._resource, api.AllocateResponse()
        try:
            for request in api.AllocateRequest.FromString(data).container_requests:
                _fill(response.container_responses.add(), resource, request.devices_ids[:])
        except NotOfferedError as error:
            log.warning("refused an allocation: %s", error)
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        return response.SerializeToString()


def _listing(resource: Resource) -> bytes:
    response = api.ListAndWatchResponse()
    for device_id, device in resource.devices.items():
        listed = response.devices.add(ID=device_id, health="Unhealthy" if device.fault else "Healthy")
        if device.numa is not None:
            listed.topology.nodes.add(ID=device.numa)
    return response.SerializeToString()


def _fill(response: api.ContainerAllocateResponse, resource: Resource, ids: list[str]) -> None:
    """Fills the response in place, and makes a UUID only for annotations. Either would show in Allocate's latency."""
    annotated = "cdi-annotations" in resource.settings.device_list_strategy
    given = answer(resource, ids, str(uuid.uuid4()) if annotated else "")
    if len(ids) > 1 and len(ids) > (distinct := len({resource.devices[device_id].id for device_id in ids})):
        log.info("a container gets %d replicas of %s on only %d device(s)", len(ids), resource.name, distinct)
    for key, value in given.env.items():
        response.envs[key] = value
    for key, value in given.annotations.items():
        response.annotations[key] = value
    for inside, host in given.mounts.items():
        response.mounts.add(container_path=inside, host_path=host)
    for inside, host in given.nodes.items():
        response.devices.add(container_path=inside, host_path=host, permissions="rw")
    for name in given.cdi_devices:
        response.cdi_devices.add(name=name)
