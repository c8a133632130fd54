"""Finds the published devices that pass the selectors of a request and of its class."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.explain import cel
from deviceplugin.explain.resource import Constraint, ExactRequest, PublishedDevice, expressions
from deviceplugin.kube.device_classes import DeviceClass
from deviceplugin.model.claims import DRIVER

OUR_CLASSES = (DRIVER, "mig.nvidia.com", f"vfio.{DRIVER}")


class Option(Struct, frozen=True):
    """One way to meet a request, with the devices that match it. A request with firstAvailable has several."""

    label: str
    request: ExactRequest
    constraints: tuple[Constraint, ...] = ()
    device_class: DeviceClass | None = None
    driver: str | None = None  # None if the class does not name one
    devices: Sequence[PublishedDevice] = ()  # those that match, or may
    errors: tuple[str, ...] = ()  # why the scheduler fails on `suspect`
    unevaluated: tuple[str, ...] = ()  # the selectors of which we cannot tell
    suspect: str = ""  # the first selector that fails, or else the one that leaves no device
    tried: Sequence[PublishedDevice] = ()  # the devices that come as far as `suspect`

    @property
    def takes_any_gpu(self) -> bool:
        return self.request.device_class_name == DRIVER and not (self.request.selectors or self.constraints)


def match(option: Option, device_class: DeviceClass | None, devices: Sequence[PublishedDevice]) -> Option:
    of_class = expressions(device_class.spec.selectors) if device_class else []
    driver = DRIVER if option.request.device_class_name in OUR_CLASSES else None
    driver = next(filter(None, map(cel.required_driver, of_class)), driver)
    option = replace(option, device_class=device_class, driver=driver)
    devices = [found for found in devices if device_class and driver in (None, found.slice.driver)]
    for expression in (*of_class, *expressions(option.request.selectors)):
        passed = []
        errors: dict[str, str] = {}  # for each distinct error, one example
        for found in devices:
            try:
                if cel.selects(expression, found.slice.driver, found.device):
                    passed.append(found)
            except cel.EvaluationError as error:
                errors.setdefault(str(error), f"the selector `{expression}` fails on {found}: {error}")
            except cel.UnsupportedError as error:
                doubt = f"cannot tell what the selector `{expression}` matches, because of {error}"
                option = replace(option, unevaluated=tuple(dict.fromkeys((*option.unevaluated, doubt))))
                passed.append(found)
        # After a selector of which we cannot tell, the scheduler may never come as far as the device that fails.
        if not option.suspect and ((errors and not option.unevaluated) or not passed):
            option = replace(option, errors=tuple(errors.values()), suspect=expression, tried=devices)
        devices = passed
    return replace(option, devices=devices)
