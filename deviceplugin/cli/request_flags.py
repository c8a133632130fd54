"""The flags with which `hold`, `borrow` and the commands for maintenance ask for GPUs."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import click
from click.core import ParameterSource

from deviceplugin.cli.help import RareOption
from deviceplugin.errors import BadInputError
from deviceplugin.model.assignments import IF_BUSY, MAX_COUNT, Assignment, text_problem
from deviceplugin.model.limits import parse_limits
from deviceplugin.parsing.times import parse_duration
from deviceplugin.settings.kinds import SECONDS

_FOREVER = "forever"
_LIMIT_KEYS = {"cpus": "cpus", "cpu_millis": "cpuMillis", "memory": "memory", "mems": "mems"}  # by flag


def _seconds(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    with contextlib.suppress(ValueError):
        return float(SECONDS.parse(text))
    with contextlib.suppress(ValueError):
        return parse_duration(text, "--timeout")  # as kubectl takes it
    raise BadInputError(f"--timeout is {text!r}", f"allowed: {SECONDS.allowed}, or a duration such as 10m")


def _length(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text in (None, _FOREVER) else parse_duration(str(text), "--for")
    except ValueError as error:
        raise BadInputError(f"{error}, or {_FOREVER}") from None


timeout_option = click.option("--timeout", metavar="SECONDS", callback=_seconds, help="Stop waiting after this long.")
if_busy_option = click.option(
    "--if-busy",
    type=click.Choice(IF_BUSY),
    default="evict",
    show_default=True,
    help="If pods have the GPU.",
)
reason_option = click.option("--reason", help="Why, for whoever else uses the node.")
for_option = click.option(
    "--for",
    "expires_after",
    metavar="DURATION",
    callback=_length,
    help=f"End it this long after the bind, as in 2h, or {_FOREVER}. Nothing is killed.",
)
whole_gpus_option = click.option(
    "--gpu", "gpus", multiple=True, required=True, help="The index or UUID of a whole GPU. Repeatable."
)
_rare_option = functools.partial(click.option, cls=RareOption)
_OPTIONS = (
    click.option("--gpu", "gpus", multiple=True, help="An index, a UUID or an atom. Repeatable."),
    click.option("--count", metavar="N", type=click.IntRange(1, MAX_COUNT), help="Pick N idle GPUs; evict nothing."),
    reason_option,
    click.option("--queue", is_flag=True, help="Wait in line behind other holds."),
    if_busy_option,
    _rare_option("--env", multiple=True, metavar="NAME=VALUE", help="On the node: add a line to the hold's env file."),
    _rare_option("--reservation", default="", help="Passed through to the spec, the env file and events."),
    _rare_option("--cpus", metavar="LIST", help="The CPUs that the hold's slice may use, as in 0-7."),
    _rare_option("--cpu-millis", metavar="N", help="Its CPU quota; 1000 is one CPU."),
    _rare_option("--memory", metavar="SIZE", help="Its memory limit, as in 64Gi."),
    _rare_option("--mems", metavar="LIST", help="The NUMA nodes that its memory may come from."),
    _rare_option("--hugepages", multiple=True, metavar="SIZE=COUNT", help="Its huge pages, as in 1Gi=8."),
    timeout_option,
)


def request_options(command: Callable[..., None]) -> Callable[..., None]:
    """The command takes `gpus` and `timeout` itself, and gives the other flags to `new_request`."""
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def given_flags() -> set[str]:
    """The parameters that the command line names, as opposed to those that have their defaults."""
    context = click.get_current_context()
    return {name for name in context.params if context.get_parameter_source(name) == ParameterSource.COMMANDLINE}


def check_choice(gpus: Sequence[str], request: Assignment) -> None:
    if request.count and gpus:
        raise BadInputError("--gpu and --count are both given", "name the GPUs, or let the agent pick them")
    if request.count and request.force:
        raise BadInputError("--count picks idle GPUs, so there is nothing to force", "name them with --gpu")


def new_request(
    allocation_id: str,
    *,
    count: int | None = None,
    env: Sequence[str] = (),
    hugepages: Sequence[str] = (),
    **flags: Any,
) -> Assignment:
    """The hold that the flags describe, still without its devices and its requester."""
    pairs = [pair.partition("=")[::2] for text in hugepages for pair in text.split(",")]
    if len(pages := dict(pairs)) < len(pairs) or not all(pages.values()):
        raise BadInputError(f"--hugepages is {','.join(hugepages)!r:.80}", "write SIZE=COUNT once for each size")
    fields = {key: flags.pop(name, None) for name, key in _LIMIT_KEYS.items()}
    try:
        limits = parse_limits(fields | {"hugepages": pages})
    except ValueError as error:
        raise BadInputError(str(error)) from None
    if malformed := [pair for pair in env if "=" not in pair]:
        raise BadInputError(f"--env is {malformed[0]!r}", "write NAME=VALUE")
    variables = dict(pair.split("=", 1) for pair in env)
    flags["reason"] = (flags.get("reason") or "").strip()  # as the agent reads it
    generation = str(time.time_ns())  # It tells the agent's answer to this request from that to an earlier one.
    request = Assignment(
        id=allocation_id, devices=(), count=count or 0, env=variables, limits=limits, generation=generation, **flags
    )
    if problem := text_problem(request):
        raise BadInputError(problem)
    return request
