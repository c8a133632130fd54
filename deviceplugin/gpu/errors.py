"""NVML's failures, as our own."""

import contextlib
from collections.abc import Iterator

import pynvml

from deviceplugin.errors import GpuplugError

ABSENT = (3, 13, 25)  # not supported, no such function, no such version of a struct
BROKEN = (8, 11, 15, 16)
MISMATCH = 18
START_ADVICE = {
    4: "the process may not open /dev/nvidia*; run it privileged",
    9: "load the kernel module (`modprobe nvidia`); in a pod, also check that /dev/nvidia* can be opened",
    17: "the device cgroup blocks /dev/nvidia*; run the pod privileged",
    27: "the driver is still starting",
}


class NvmlError(GpuplugError):
    def __init__(self, problem: str, remedy: str = "", *, code: int | None = None) -> None:
        super().__init__(problem, remedy)
        self.code = code

    @property
    def gpu_broken(self) -> bool:
        return self.code in BROKEN

    @property
    def in_use(self) -> bool:
        return bool(self.code == pynvml.NVML_ERROR_IN_USE)

    @property
    def hung(self) -> bool:
        cause = self.__cause__
        return cause.hung if isinstance(cause, NvmlError) else isinstance(cause, TimeoutError)

    @property
    def driver_present(self) -> bool:
        """The driver is installed, and the message has the remedy."""
        return self.code == MISMATCH or self.code in START_ADVICE


@contextlib.contextmanager
def translating() -> Iterator[None]:
    """Turns pynvml's exceptions and a missed deadline into NvmlError."""
    try:
        yield
    except pynvml.NVMLError as error:
        raise NvmlError(f"{error} (NVML error {error.value})", code=error.value) from error
    except UnicodeDecodeError as error:
        raise NvmlError("the driver answers with bytes that are no text") from error
    except TimeoutError as error:
        raise NvmlError(str(error)) from error
