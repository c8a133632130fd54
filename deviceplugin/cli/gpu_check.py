"""`gpuplug gpu-check`: its flags, and the report as Markdown."""

import importlib.metadata
import platform
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

import click
from msgspec.structs import replace

from deviceplugin.cdi.generate import generate
from deviceplugin.cdi.vendor import VENDOR_KIND
from deviceplugin.cli.wiring import Resolver, load, loader_for, with_settings
from deviceplugin.doctor.gpu_check.figures import compare_figures
from deviceplugin.doctor.gpu_check.smi import compare, read_report
from deviceplugin.doctor.gpu_check.trial import triton_problem, try_device
from deviceplugin.errors import BadInputError, GpuplugError, describe
from deviceplugin.gpu.discovery import Discovery
from deviceplugin.gpu.programs import run_program
from deviceplugin.gpu.scanner import Scan
from deviceplugin.gpu.stats import DEADLINE_SECONDS, StatsReader
from deviceplugin.host.files import write_if_changed
from deviceplugin.host.view import HostView
from deviceplugin.model.inventory import Inventory
from deviceplugin.parsing.text import printable
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.recording.calls import Recorder
from deviceplugin.simulation.recording.finish import finish_recording


class _Line(NamedTuple):
    text: str
    failed: bool = False


class _Notes(NamedTuple):
    """What the report adds about the hardware, after the platform and before the trials."""

    platform: str = ""
    trials: str = ""


_PATIENCE_SECONDS = 60  # A slow driver is worth a report too.
_SIMULATED = _Notes(", simulated", "\nA simulated host's libcuda has no functions, so expect each trial to fail.\n")


@click.command("gpu-check", short_help="Check gpuplug against a real GPU, for a bug report.")
@click.option("--no-isolation", is_flag=True, help="Make no mount namespace, and only list the files that CUDA uses.")
@click.option(
    "--record",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also save what the host shows, without its name, serial numbers or UUIDs, for --simulate to replay.",
)
@with_settings("driver", "cdi", "files")
def gpu_check(resolver: Resolver, no_isolation: bool, record: Path | None) -> None:
    """Compare gpuplug's GPUs and figures with nvidia-smi's, and run a CUDA kernel with each device's CDI files alone.

    It changes nothing, and needs no root. The report is Markdown, to be pasted into a bug.

    \b
    Example:
      gpuplug gpu-check --record host.json > report.md
    """
    settings = replace(load(resolver), cdi_hooks="none")
    if record and (record.is_symlink() or (record.exists() and not record.is_file()) or not record.parent.is_dir()):
        raise BadInputError(f"--record {record} is a link, a device or in no folder", "name a plain file")
    recorder = Recorder()
    view = HostView(settings)
    discovery = Discovery(recorder.watch(loader_for(settings)))
    notes = _SIMULATED if settings.simulate else _Notes()
    system = f"Python {platform.python_version()}, Linux {platform.release()} on {platform.machine()}"
    click.echo(f"## gpuplug gpu-check\n\ngpuplug {importlib.metadata.version('gpuplug')}, {system}")
    failures = 0
    for text, failed in _lines(view, discovery, settings, notes, isolate=not no_isolation):
        failures += failed
        click.echo("\n".join(map(printable, text.split("\n"))))
    click.echo(f"\n**{f'{failures} check(s) failed' if failures else 'Every check passed'}.**")
    if record:
        write_if_changed(record, finish_recording(recorder, view, discovery, settings))
        click.echo(f"wrote {record}; replay it with --simulate {record}", err=True)
    sys.exit(bool(failures))


def _lines(view: HostView, discovery: Discovery, settings: Settings, notes: _Notes, isolate: bool) -> Iterator[_Line]:
    discovery.nvml.with_attributes = True
    try:
        inventory = discovery.scan(view, settings)
    except GpuplugError as error:
        yield _Line(f"\nFAILED: {error}", failed=True)
        return
    toolkit = ".".join(map(str, inventory.toolkit.version or "?")) if inventory.toolkit else "none"
    yield _Line(f"\nPlatform {inventory.platform}{notes.platform}; NVIDIA's toolkit: {toolkit}")
    yield from (_Line(f"- FAILED: {warning}", failed=True) for warning in inventory.warnings)
    yield from (_Line(f"- FAILED: {gpu.id}: {gpu.fault}", failed=True) for gpu in inventory.gpus if gpu.fault)
    # A Jetson may have no nvidia-smi.
    yield from _section("Inventory", _inventory(inventory, view), optional=inventory.platform != "nvml")
    scan = Scan(settings=settings, view=view, inventory=inventory)
    yield from _section("Figures", _figures(scan, inventory, StatsReader(discovery.nvml, seconds=_PATIENCE_SECONDS)))
    yield from _section("CUDA with the spec's files alone", _trials(inventory, view, settings, notes, isolate))


def _section(title: str, lines: Iterator[_Line], *, optional: bool = False) -> Iterator[_Line]:
    yield _Line(f"\n### {title}\n")
    try:
        yield from lines
    except (GpuplugError, OSError) as error:
        yield _Line(f"{'Not checked' if optional else 'FAILED'}: {describe(error)}", failed=not optional)


def _inventory(inventory: Inventory, view: HostView) -> Iterator[_Line]:
    if inventory.platform == "wsl":
        raise GpuplugError("WSL2 has one device for all its GPUs")
    rows = compare(inventory, partial(_smi, view))
    yield _Line("| Of | Field | gpuplug | nvidia-smi |\n|---|---|---|---|")
    for row in rows:
        agreement = "does not tell" if row.theirs is None else "the same"
        theirs = f"DIFFERS: {row.theirs}" if row.differs else agreement
        yield _Line(f"| {row.subject} | {row.field} | {row.ours or '-'} | {theirs} |", failed=row.differs)


def _figures(scan: Scan, inventory: Inventory, reader: StatsReader) -> Iterator[_Line]:
    def report() -> Element:
        try:
            return read_report(partial(_smi, scan.view))
        except GpuplugError:  # The section before says why, and our figures are still worth showing.
            return Element("nvidia_smi_log")

    began = time.monotonic()
    samples = reader.read(scan)
    seconds = time.monotonic() - began
    yield _Line(f"The first reading took {seconds:.2f} s; the agent waits {DEADLINE_SECONDS} s for a GPU.\n")
    errors = [(gpu.index, error) for gpu in inventory.gpus if (error := samples[gpu.id].error)]
    yield from (_Line(f"GPU {index} has no figures: {error}\n") for index, error in errors)
    if rows := compare_figures(inventory, partial(reader.read, scan), report):
        yield _Line("| Of | Figure | gpuplug | nvidia-smi |\n|---|---|---|---|")
    for row in rows:
        ours = _amount(row.ours, row.figure.unit) if row.ours else "-"
        theirs = "does not tell" if row.theirs is None else _amount([row.theirs], row.figure.unit)
        verdict = f"DIFFERS: {theirs}" if row.differs else theirs
        yield _Line(f"| {row.subject} | {row.figure.title} | {ours} | {verdict} |", failed=row.differs)


def _amount(values: Iterable[float], unit: str) -> str:
    numbers = dict.fromkeys(f"{round(value, 1):.10g}" for value in sorted(values))
    return f"{' to '.join(numbers)} {unit}".strip()


def _smi(view: HostView, *words: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        return run_program(view, scratch, ["nvidia-smi", *words], {}, seconds=_PATIENCE_SECONDS)


def _trials(inventory: Inventory, view: HostView, settings: Settings, notes: _Notes, isolate: bool) -> Iterator[_Line]:
    rendered = generate(view, inventory, settings, VENDOR_KIND)
    mounts = len(rendered.spec.container_edits.mounts)
    yield _Line(f"CDI {rendered.spec.cdi_version}, with {mounts} shared mounts and no hook.\n{notes.trials}")
    yield from (_Line(f"- warning: {warning}") for warning in rendered.warnings)
    yield _result("Triton's look-up of libcuda", triton_problem(rendered.spec), "it succeeds")
    defined = {device.name for device in rendered.spec.devices}
    for gpu in inventory.gpus:
        names = [instance.uuid for instance in gpu.instances] if gpu.mig_enabled else [gpu.id]
        for name in names:
            if name not in defined:
                yield _Line(f"- {name}: FAILED: the spec lacks it", failed=True)
                continue
            trial = try_device(rendered.spec, name, view, isolate=isolate)
            how = (
                "in a root with only those files" if trial.isolated else "without isolation, by the files that it used"
            )
            yield _result(name, trial.problem, "the kernel ran", f" ({how})")


def _result(subject: str, problem: str | None, success: str, detail: str = "") -> _Line:
    return _Line(f"- {subject}: {f'FAILED: {problem}' if problem else success}{detail}", failed=bool(problem))
