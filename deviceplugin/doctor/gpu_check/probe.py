"""Runs a CUDA kernel with one CDI device's files alone.

This script changes its root folder, so it runs in a process of its own and must import nothing from gpuplug.
It takes `{root, mounts, visible, isolate}` as JSON on standard input, and prints `{isolated, problem, uuids, outside}`.
"""

import contextlib
import ctypes
import json
import os
import re
import sys
import uuid
from typing import Any

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
# Every image has these libraries. They are loaded first, so that the linker finds them by name afterwards.
_BASE_LIBRARIES = ("libm.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libgcc_s.so.1", "libstdc++.so.6")
_BASE_PATHS = ("/proc", "/sys", "/dev/null", "/dev/zero", "/dev/urandom", "/dev/random")
_ANSWER = 42
# The kernel is PTX source, so that the trial needs the driver's compiler too.
KERNEL = f"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry answer(.param .u64 out) {{
    .reg .b32 %value;
    .reg .b64 %generic, %place;
    ld.param.u64 %generic, [out];
    cvta.to.global.u64 %place, %generic;
    mov.u32 %value, {_ANSWER};
    st.global.u32 [%place], %value;
    ret;
}}
"""


class CudaError(Exception):
    """A CUDA call has failed, or has given a wrong result."""


def _unshare(libc: Any) -> bool:
    """Enters a private mount namespace, so that our mounts end with this process."""
    user, group = os.getuid(), os.getgid()
    if libc.unshare(_NEW_MOUNTS):
        if libc.unshare(_NEW_MOUNTS | _NEW_USERS):
            return False
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    return not libc.mount(None, b"/", None, _RECURSIVE | _PRIVATE, None)


def _isolate(root: str, mounts: dict[str, str]) -> bool:
    libc = ctypes.CDLL(None, use_errno=True)
    try:
        if not _unshare(libc) or libc.mount(b"tmpfs", os.fsencode(root), b"tmpfs", 0, None):
            return False
    except OSError:
        return False
    # Every mount point is made before anything is mounted, so that none is made inside a folder of the host.
    mounts = dict(sorted((mounts | {path: path for path in _BASE_PATHS if os.path.exists(path)}).items()))
    for inside, source in mounts.items():
        os.makedirs(root + (inside if os.path.isdir(source) else os.path.dirname(inside)), exist_ok=True)
        if not os.path.isdir(source):
            open(root + inside, "a").close()
    for inside, source in mounts.items():
        if libc.mount(os.fsencode(source), os.fsencode(root + inside), None, _BIND | _RECURSIVE, None):
            raise OSError(ctypes.get_errno(), f"cannot mount it: {os.strerror(ctypes.get_errno())}", source)
    os.chroot(root)
    os.chdir("/")
    return True


def _files_in_use() -> set[str]:
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        found = set(re.findall(r" (/\S.*)$", maps.read(), re.MULTILINE))
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    return {path for path in found if os.path.exists(path) and not path.startswith(_BASE_PATHS)}


def _run_kernel(library: str, uuids: list[str]) -> None:
    cuda = ctypes.CDLL(library)

    def call(name: str, *arguments: object) -> None:
        if not hasattr(cuda, name):
            raise CudaError(f"libcuda lacks {name}")
        if code := getattr(cuda, name)(*arguments):
            raise CudaError(f"{name} fails with CUDA error {code}")

    count, device, result = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    context, module, function, memory = (ctypes.c_void_p() for _ in range(4))
    call("cuInit", 0)
    call("cuDeviceGetCount", ctypes.byref(count))
    for number in reversed(range(count.value)):
        call("cuDeviceGet", ctypes.byref(device), number)
        call("cuDeviceGetUuid_v2", found := ctypes.create_string_buffer(16), device)
        uuids.append(str(uuid.UUID(bytes=found.raw)))
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuModuleLoadData", ctypes.byref(module), KERNEL.encode())
    call("cuModuleGetFunction", ctypes.byref(function), module, b"answer")
    call("cuMemAlloc_v2", ctypes.byref(memory), ctypes.c_size_t(4))
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(memory))
    call("cuLaunchKernel", function, 1, 1, 1, 1, 1, 1, 0, None, parameters, None)
    call("cuMemcpyDtoH_v2", ctypes.byref(result), memory, ctypes.c_size_t(4))
    if result.value != _ANSWER:
        raise CudaError(f"the kernel wrote {result.value}, not {_ANSWER}")


def main() -> None:
    job = json.load(sys.stdin)
    for name in _BASE_LIBRARIES:
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)
    before = _files_in_use()
    result: dict[str, Any] = {"isolated": False, "problem": None, "uuids": [], "outside": []}
    try:
        result["isolated"] = job["isolate"] and _isolate(job["root"], job["mounts"])
        library = "libcuda.so.1"
        if result["isolated"] and (folder := os.environ.get("TRITON_LIBCUDA_PATH")):
            # Triton links against this file, and has to get the same library as those who load it by name.
            if ctypes.CDLL(library)._handle != ctypes.CDLL(f"{folder}/{library}")._handle:
                raise CudaError(f"Triton would get another libcuda from {folder}")
        elif not result["isolated"]:  # Without isolation, the files that CUDA used are compared with the spec.
            os.environ["CUDA_VISIBLE_DEVICES"] = job["visible"]
            library = next((source for path, source in job["mounts"].items() if path.endswith(f"/{library}")), library)
        _run_kernel(library, result["uuids"])
    except (CudaError, OSError) as error:
        result["problem"] = str(error)
    if not result["isolated"]:
        given = tuple(f"{os.path.realpath(source)}/" for source in job["mounts"].values())
        result["outside"] = sorted(path for path in _files_in_use() - before if not f"{path}/".startswith(given))
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
