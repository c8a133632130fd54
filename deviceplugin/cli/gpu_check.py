"""`gpuplug gpu-check`."""

import importlib.metadata
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from deviceplugin.agent.client import printable
from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.vendor import VENDOR_KIND
from deviceplugin.cli.wiring import Resolver, load, loader_for, with_settings
from deviceplugin.doctor.gpu_check.smi import compare
from deviceplugin.doctor.gpu_check.trial import triton_problem, try_device
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.programs import run_program
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.recording.calls import Recorder
from deviceplugin.simulation.recording.finish import finish_recording

Line = tuple[str, bool]  # the text, and whether it tells of a failure


@click.command("gpu-check", short_help="Check gpuplug against a real GPU, for a bug report.")
@click.option("--no-isolation", is_flag=True, help="Make no mount namespace, and only list the files that CUDA uses.")
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save what the host shows, without its name, serial numbers or UUIDs, for --simulate to replay.",
)
@with_settings("driver", "cdi", "files")
def gpu_check(resolver: Resolver, no_isolation: bool, record: Path | None) -> None:
    """Compare gpuplug's inventory with nvidia-smi, and run a CUDA kernel with each device's CDI files alone.

    It changes nothing, and needs no root. The report is Markdown, to be pasted into a bug.

    \b
    Example:
      gpuplug gpu-check --record host.json > report.md
    """
    settings = replace(load(resolver), cdi_hooks="none")
    if record and (record.is_symlink() or (record.exists() and not record.is_file()) or not record.parent.is_dir()):
        raise BadInputError(f"--record {record} is a link, a device or in no folder", "name a plain file")
    recorder = Recorder()
    view, discovery = HostView(settings), Discovery(recorder.watch(loader_for(settings)))
    system = f"Python {platform.python_version()}, Linux {platform.release()} on {platform.machine()}"
    click.echo(f"## gpuplug gpu-check\n\ngpuplug {importlib.metadata.version('gpuplug')}, {system}")
    failures = 0
    for text, failed in _lines(view, discovery, settings, isolate=not no_isolation):
        failures += failed
        click.echo("\n".join(map(printable, text.split("\n"))))
    click.echo(f"\n**{f'{failures} check(s) failed' if failures else 'Every check passed'}.**")
    if record:
        write_if_changed(record, finish_recording(recorder, view, discovery, settings))
        click.echo(f"wrote {record}; replay it with --simulate {record}", err=True)
    sys.exit(bool(failures))


def _lines(view: HostView, discovery: Discovery, settings: Settings, *, isolate: bool) -> Iterator[Line]:
    discovery.nvml.with_attributes = True
    try:
        inventory = discovery.scan(view, settings)
    except GpuplugError as error:
        yield f"\nFAILED: {error}", True
        return
    toolkit = ".".join(map(str, inventory.toolkit.version or "?")) if inventory.toolkit else "none"
    yield (
        f"\nPlatform {inventory.platform}{', simulated' * bool(settings.simulate)}; NVIDIA's toolkit: {toolkit}",
        False,
    )
    yield from ((f"- FAILED: {warning}", True) for warning in inventory.warnings)
    yield from ((f"- FAILED: {gpu.id}: {gpu.fault}", True) for gpu in inventory.gpus if gpu.fault)
    for title, lines in (
        ("Inventory", _inventory(inventory, view)),
        ("CUDA with the spec's files alone", _trials(inventory, view, settings, isolate)),
    ):
        yield f"\n### {title}\n", False
        try:
            yield from lines
        except (GpuplugError, OSError) as error:
            optional = title == "Inventory" and inventory.platform != "nvml"  # a Jetson may have no nvidia-smi
            yield f"{'Not checked' if optional else 'FAILED'}: {describe(error)}", not optional


def _inventory(inventory: Inventory, view: HostView) -> Iterator[Line]:
    if inventory.platform == "wsl":
        raise GpuplugError("WSL2 has one device for all its GPUs")
    with tempfile.TemporaryDirectory() as scratch:
        rows = compare(inventory, lambda *words: run_program(view, scratch, ["nvidia-smi", *words], {}, seconds=60))
    yield "| Of | Field | gpuplug | nvidia-smi |\n|---|---|---|---|", False
    for row in rows:
        theirs = f"DIFFERS: {row.theirs}" if row.differs else "the same" if row.theirs is not None else "does not tell"
        yield f"| {row.subject} | {row.field} | {row.ours or '-'} | {theirs} |", row.differs


def _trials(inventory: Inventory, view: HostView, settings: Settings, isolate: bool) -> Iterator[Line]:
    rendered = generate(view, inventory, settings, VENDOR_KIND)
    common = rendered.spec.container_edits
    yield f"CDI {rendered.spec.cdi_version}, with {len(common.mounts)} shared mounts and no hook.\n", False
    if settings.simulate:
        yield "A simulated host's libcuda has no functions, so expect each trial to fail.\n", False
    yield from ((f"- warning: {warning}", False) for warning in rendered.warnings)
    problem = triton_problem(rendered.spec)
    yield f"- Triton's look-up of libcuda: {f'FAILED: {problem}' if problem else 'it succeeds'}", bool(problem)
    defined = {device.name for device in rendered.spec.devices}
    for gpu in inventory.gpus:
        for name in [instance.uuid for instance in gpu.instances] if gpu.mig_enabled else [gpu.id]:
            if name not in defined:
                yield f"- {name}: FAILED: the spec lacks it", True
                continue
            trial = try_device(rendered.spec, name, view, isolate=isolate)
            how = (
                "in a root with only those files" if trial.isolated else "without isolation, by the files that it used"
            )
            yield (
                f"- {name}: {f'FAILED: {trial.problem}' if trial.problem else 'the kernel ran'} ({how})",
                bool(trial.problem),
            )
