"""Who called `borrow`, and the environment that they had before sudo replaced it."""

import os
import pwd
from collections.abc import Callable

from deviceplugin.errors import BadInputError
from deviceplugin.host.processes import command_of, read, stat_fields

_SET_BY_SUDO = ("HOME", "LOGNAME", "MAIL", "PATH", "SHELL", "USER")


def identity(user: str | None) -> tuple[list[Callable[[], None]], dict[str, str]]:
    """The steps for becoming the user, and that user's environment."""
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
    return [
        lambda: os.setgroups(groups),
        lambda: os.setgid(account.pw_gid),
        lambda: os.setuid(account.pw_uid),
    ], variables


def ancestry(pid: int) -> list[int]:
    """The process, its parent, and so on, for as far as they can be read."""
    found = []
    try:
        while pid:
            found.append(pid)
            pid = int(stat_fields(f"/proc/{pid}")[1])
    except OSError:
        pass
    return found


def _before_sudo() -> dict[str, str]:
    """sudo stays as our parent, and /proc shows the environment that it was started with."""
    if command_of("/proc", os.getppid()) != "sudo":
        return {}
    pairs = (os.fsdecode(pair).partition("=") for pair in read(f"/proc/{os.getppid()}/environ").split(b"\0"))
    return {key: value for key, equals, value in pairs if key and equals}
