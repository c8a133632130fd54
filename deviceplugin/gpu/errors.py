"""NVML's status codes and exceptions, translated into NvmlError."""

import contextlib
from collections.abc import Iterator

import pynvml

from deviceplugin.errors import GpuplugError

ABSENT = (3, 13, 25)  # not supported, no such function, no such version of a struct
BROKEN = (8, 11, 15, 16)  # power cables, interrupts, the GPU is lost, a reset is required
# By status, why NVML does not start although the driver is installed, and the remedy. Either can be empty.
START_FAILURES: dict[int | None, tuple[str, str]] = {
    4: ("the process may not open /dev/nvidia*", "run it privileged"),
    9: ("", "load the kernel module (`modprobe nvidia`); in a pod, also check that /dev/nvidia* can be opened"),
    17: ("the device cgroup blocks /dev/nvidia*", "run the pod privileged"),
    18: ("the library is {library} and the kernel module {module}", "reload the module or reboot"),
    27: ("the driver is still starting", ""),
}


class NvmlError(GpuplugError):
    """NVML has failed or has not returned. `code` is its status, if it gave one."""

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
    def lost(self) -> bool:
        return bool(self.code == pynvml.NVML_ERROR_GPU_IS_LOST)

    @property
    def reset_required(self) -> bool:
        return bool(self.code == pynvml.NVML_ERROR_RESET_REQUIRED)

    @property
    def hung(self) -> bool:
        cause = self.__cause__
        return cause.hung if isinstance(cause, NvmlError) else isinstance(cause, TimeoutError)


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
