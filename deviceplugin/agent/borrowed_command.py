"""Runs the command of a `borrow`: as which user, with which variables, and with our signals passed on."""

import os
import pwd
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.host.logs import log_fatal
from deviceplugin.host.processes import command_of, read

_SET_BY_SUDO = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "USER")
_FORWARDED = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)
_SI_KERNEL = 0x80
_CANNOT_RUN = 126  # as in a shell


def why_no_program(program: str, search_path: str | None = None) -> tuple[str, int] | None:
    """With a shell's exit code."""
    if shutil.which(program, path=search_path):
        return None
    if os.path.isfile(program) and "/" in program:
        return f"{program} is not executable; use `chmod +x`", _CANNOT_RUN
    return f"{program} is no program on the PATH; give its path", 127


def identity(user: str | None) -> tuple[list[Callable[[], None]], dict[str, str]]:
    """The steps for becoming `user`, or else whoever called sudo, and that user's variables."""
    variables = dict(os.environ)
    caller = variables.get("SUDO_UID") if os.geteuid() == 0 else None
    name = user or caller
    if name is None:
        return [], variables
    try:
        account = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise BadInputError(f"this host has no user {name!r}", "name one with --user") from None
    variables |= {"HOME": account.pw_dir, "USER": account.pw_name, "LOGNAME": account.pw_name}
    # For any other user, the caller's variables would be a way around sudo's rules.
    if str(account.pw_uid) == caller:
        earlier = _before_sudo()
        variables = earlier | variables | {key: earlier[key] for key in _SET_BY_SUDO if key in earlier}
    if account.pw_uid == os.geteuid():
        return [], variables
    if os.geteuid() != 0:
        raise BadInputError("only root can run a command as another user", "use sudo")
    groups = os.getgrouplist(account.pw_name, account.pw_gid)
    uid, gid = account.pw_uid, account.pw_gid
    return [lambda: os.setgroups(groups), lambda: os.setgid(gid), lambda: os.setuid(uid)], variables


def _before_sudo() -> dict[str, str]:
    """sudo stays as our parent, and /proc shows the environment that it was started with."""
    if command_of("/proc", os.getppid()) != "sudo":
        return {}
    pairs = (os.fsdecode(pair).partition("=") for pair in read(f"/proc/{os.getppid()}/environ").split(b"\0"))
    return {key: value for key, equals, value in pairs if key and equals}


def run(command: tuple[str, ...], steps: list[Callable[[], None]], **options: Any) -> int:
    """Returns the command's exit code. `steps` run in the child before it, and `options` go to `Popen`."""
    awaited = (*_FORWARDED, signal.SIGCHLD)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)

    def prepare() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        try:
            for step in steps:
                step()
        except (GpuplugError, OSError) as error:  # Popen would not pass the reason on.
            log_fatal(describe(error))
            os._exit(_CANNOT_RUN)

    try:
        child = subprocess.Popen(command, preexec_fn=prepare, **options)  # noqa: PLW1509 (no threads here)
    except OSError as error:
        log_fatal(f"cannot run {describe(error)}")
        return _CANNOT_RUN
    while child.poll() is None:
        received = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C to the command too, and twice would cut its clean-up short.
        has_it_already = received.si_signo in _FROM_THE_KEYBOARD and received.si_code == _SI_KERNEL
        if received.si_signo in _FORWARDED and not has_it_already:
            child.send_signal(received.si_signo)
    return child.returncode


def exit_as(code: int) -> NoReturn:
    """Ends this process as the command has ended: with its exit code, or by its signal if `code` is negative."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core file would overwrite the command's.
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        os.kill(os.getpid(), -code)
    sys.exit(code)
