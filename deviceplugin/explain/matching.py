"""Finds the published devices that pass the selectors of a request and of its class."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.explain import cel
from deviceplugin.explain.cel import UnsupportedError
from deviceplugin.explain.pools import PublishedDevice
from deviceplugin.explain.resource import DeviceClass, ExactRequest
from deviceplugin.model.claims import DRIVER

OUR_CLASSES = (DRIVER, "mig.nvidia.com", f"vfio.{DRIVER}")


class Option(Struct, frozen=True, kw_only=True):
    """One way to meet a request, with the devices that match it. A request with firstAvailable has several."""

    label: str
    request: ExactRequest
    device_class: DeviceClass | None
    driver: str | None  # None if the class does not name one
    devices: Sequence[PublishedDevice] = ()  # those that match, or may
    errors: tuple[str, ...] = ()  # the selectors on which the scheduler fails too
    unevaluated: tuple[str, ...] = ()  # the selectors that our evaluator does not support
    # If no device matches: the last selector that was tried (in words, and its CEL), and the devices that it rejected.
    last_selector: str = ""
    last_expression: str = ""
    last_devices: Sequence[PublishedDevice] = ()


def match(
    label: str, request: ExactRequest, device_class: DeviceClass | None, devices: Sequence[PublishedDevice]
) -> Option:
    name = request.device_class_name
    driver = DRIVER if name in OUR_CLASSES else None
    if device_class is None:
        return Option(label=label, request=request, device_class=None, driver=driver)
    selectors = [(f"DeviceClass {name}", one.cel.expression) for one in device_class.spec.selectors]
    selectors += [("the request", one.cel.expression) for one in request.selectors]
    driver = next(filter(None, (cel.required_driver(expression) for _, expression in selectors)), driver)
    option = Option(label=label, request=request, device_class=device_class, driver=driver)
    errors: dict[str, str] = {}  # for each distinct error, one example
    unevaluated: dict[str, None] = {}
    for source, expression in selectors:
        selector, passed = f"the selector `{expression}` of {source}", []
        for found in devices:
            try:
                if cel.selects(expression, found.slice.driver, found.device):
                    passed.append(found)
            except cel.EvaluationError as error:
                # After an unevaluated selector, the scheduler may never have come as far as this device.
                if not unevaluated:
                    errors.setdefault(str(error), f"{selector} fails on {found}: {error}")
            except UnsupportedError as error:
                unevaluated[f"{selector} is not evaluated here, because of {error}"] = None
                passed.append(found)
        option = replace(option, errors=tuple(errors.values()))
        if not passed:
            return replace(option, last_selector=selector, last_expression=expression, last_devices=devices)
        devices = passed
    return replace(option, devices=devices, unevaluated=tuple(unevaluated))
