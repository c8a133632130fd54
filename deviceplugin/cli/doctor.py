"""`gpuplug doctor`: its flags, and the findings as text."""

import sys

import click

from deviceplugin.cli.wiring import Resolver, discovery_for, load, output_option, with_settings

_LABELS = {
    "ok": ("ok", "green"),
    "unchecked": ("not checked", "blue"),
    "warning": ("warning", "yellow"),
    "failure": ("BROKEN", "red"),
}


@click.command(short_help="Find out why a container gets no GPU.")
@output_option
@with_settings("driver", "cdi", "kubelet", "plugin", "files", "agent", "helper")
def doctor(resolver: Resolver, output: str) -> None:
    """Walk the path from driver to container, and name the first broken step. Changes nothing.

    Exits 1 if a step is broken.

    \b
    Example:
      kubectl -n kube-system exec ds/gpuplug -c agent -- gpuplug doctor
    """
    from deviceplugin.doctor.access import open_device_node
    from deviceplugin.doctor.checks import diagnose
    from deviceplugin.doctor.facts import NodeFacts
    from deviceplugin.state import stored

    settings = load(resolver)
    # No driver stands behind a simulated host's device nodes, so they are never opened.
    open_node = (lambda path: None) if settings.simulate else open_device_node
    diagnosis = diagnose(NodeFacts(settings, discovery_for(settings), open_node))
    if output == "json":
        click.echo(stored.encode(diagnosis), nl=False)
    else:
        indent = "\n" + " " * 26
        for step, findings in diagnosis.steps.items():
            for finding in findings:
                word, colour = _LABELS[finding.level]
                code = f" [{finding.code}]" if finding.code != finding.level else ""
                lines = [*(finding.evidence + code).splitlines(), *([f"fix: {finding.fix}"] if finding.fix else [])]
                click.echo(f"{step:<14}{click.style(f'{word:<12}', fg=colour)}{indent.join(lines)}")
        broken = diagnosis.first_broken_step
        click.echo(f"\nThe first broken step is: {broken}" if broken else "\nNo checked step is broken.")
        if not broken and diagnosis.unchecked_steps:
            click.echo(f"Not fully checked: {', '.join(diagnosis.unchecked_steps)}")
    sys.exit(1 if diagnosis.first_broken_step else 0)
