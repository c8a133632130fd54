"""`gpuplug doctor`: its flags, and the findings as text."""

import sys
from collections.abc import Iterator

import click
import msgspec

from deviceplugin.cli.remote import connect, remote_options, require_own_node
from deviceplugin.cli.wiring import Resolver, discovery_for, load, output_option, with_settings
from deviceplugin.doctor.finding import Diagnosis
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.parsing.text import printable
from deviceplugin.settings.table import Group, Settings

DOCTOR_GROUPS: tuple[Group, ...] = ("driver", "cdi", "kubelet", "plugin", "files", "agent", "helper")
_LABELS = {
    "ok": ("ok", "green"),
    "unchecked": ("not checked", "blue"),
    "warning": ("warning", "yellow"),
    "failure": ("BROKEN", "red"),
}


@click.command(short_help="Find out why a container gets no GPU.")
@output_option
@remote_options
@with_settings(*DOCTOR_GROUPS)
def doctor(resolver: Resolver, output: str, node: str | None, context: str) -> None:
    """Walk the path from driver to container, and name the first broken step. Changes nothing.

    With --node, that node's agent does it, with its own settings. Exits 1 if a step is broken.

    \b
    Example:
      gpuplug doctor --node gpu-7
    """
    check_place(node, context)
    diagnosis = _ask_agent(resolver().settings, node, context) if node else diagnose_here(load(resolver))
    if output == "json":
        click.echo(msgspec.json.format(msgspec.json.encode(diagnosis), indent=2))
    else:
        click.echo("\n".join(_lines(diagnosis)))
    sys.exit(1 if diagnosis.first_broken_step else 0)


def check_place(node: str | None, context: str) -> None:
    """--kubeconfig may stand without --node, since the doctor checks its rights."""
    if context and not node:
        raise BadInputError("--context is for another node", "name it with --node")
    if not node:
        require_own_node()


def diagnose_here(settings: Settings) -> Diagnosis:
    from deviceplugin.doctor.access import open_device_node
    from deviceplugin.doctor.checks import diagnose
    from deviceplugin.doctor.facts import NodeFacts

    # No driver stands behind a simulated host's device nodes, so they are never opened.
    open_node = (lambda path: None) if settings.simulate else open_device_node
    return diagnose(NodeFacts(settings, discovery_for(settings), open_node))


def _ask_agent(settings: Settings, node: str, context: str) -> Diagnosis:
    from deviceplugin.kube.gpu_reports import ask_agent

    try:
        return msgspec.json.decode(ask_agent(connect(settings, context), node, "Doctor"), type=Diagnosis)
    except (UnicodeDecodeError, msgspec.MsgspecError) as error:
        remedy = "use the same release of gpuplug as its agent"
        raise GpuplugError(f"the answer of {node} cannot be understood: {error}", remedy) from error


def _lines(diagnosis: Diagnosis) -> Iterator[str]:
    indent = "\n" + " " * 26
    for step, findings in diagnosis.steps.items():
        for finding in findings:
            word, colour = _LABELS[finding.level]
            code = f" [{finding.code}]" if finding.code != finding.level else ""
            lines = [*(finding.evidence + code).splitlines(), *([f"fix: {finding.fix}"] if finding.fix else [])]
            yield f"{printable(step):<14}{click.style(f'{word:<12}', fg=colour)}{indent.join(map(printable, lines))}"
    yield ""
    if diagnosis.first_broken_step:
        yield printable(f"The first broken step is: {diagnosis.first_broken_step}")
    else:
        yield "No checked step is broken."
        if diagnosis.unchecked_steps:
            yield printable(f"Not fully checked: {', '.join(diagnosis.unchecked_steps)}")
