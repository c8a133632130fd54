"""Which published devices pass the selectors of a request and of its class."""

from collections.abc import Sequence

from msgspec import Struct

from deviceplugin.explain import cel
from deviceplugin.explain.celsyntax import UnsupportedError
from deviceplugin.explain.resource import DeviceClass, ExactRequest
from deviceplugin.explain.supply import Published
from deviceplugin.model.claims import DRIVER

OUR_CLASSES = (DRIVER, "mig.nvidia.com", f"vfio.{DRIVER}")


class Option(Struct, frozen=True, kw_only=True):
    """One way to meet a request. With firstAvailable there are several."""

    label: str
    request: ExactRequest
    device_class: DeviceClass | None
    driver: str | None  # if the class says
    devices: tuple[Published, ...] = ()  # those that match, or may
    errors: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    last_selector: str = ""  # the one that left no device,
    last_devices: tuple[Published, ...] = ()  # of these


def match(label: str, request: ExactRequest, device_class: DeviceClass | None, devices: Sequence[Published]) -> Option:
    name = request.device_class_name
    driver = DRIVER if name in OUR_CLASSES else None
    if device_class is None:
        return Option(label=label, request=request, device_class=None, driver=driver)
    selectors = [(f"DeviceClass {name}", one.cel.expression) for one in device_class.spec.selectors]
    selectors += [("the request", one.cel.expression) for one in request.selectors]
    driver = next(filter(None, (cel.required_driver(expression) for _, expression in selectors)), driver)
    errors: dict[str, str] = {}
    doubts: dict[str, None] = {}
    left = tuple(devices)
    for owner, expression in selectors:
        selector, passed = f"the selector `{expression}` of {owner}", []
        for found in left:
            try:
                if cel.selects(expression, found.slice.driver, found.device):
                    passed.append(found)
            except cel.EvaluationError as error:
                # A device that only may have passed an earlier selector proves nothing.
                if not doubts:
                    errors.setdefault(str(error), f"{selector} fails on {found}: {error}")
            except UnsupportedError as error:
                doubts[f"{selector} is not evaluated here, because of {error}"] = None
                passed.append(found)
        if not passed:
            return Option(
                label=label,
                request=request,
                device_class=device_class,
                driver=driver,
                devices=(),
                errors=tuple(errors.values()),
                doubts=(),
                last_selector=selector,
                last_devices=left,
            )
        left = tuple(passed)
    return Option(
        label=label,
        request=request,
        device_class=device_class,
        driver=driver,
        devices=left,
        errors=tuple(errors.values()),
        doubts=tuple(doubts),
    )
