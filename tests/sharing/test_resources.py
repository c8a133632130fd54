"""From a config file and hardware to resources."""

import msgspec
import pynvml
import pytest

from deviceplugin.cli.wiring import discovery_for
from deviceplugin.errors import BadInputError, GpuplugError
from deviceplugin.host.view import HostView
from deviceplugin.kubelet.api import deviceplugin_pb2 as api
from deviceplugin.model.inventory import Gpu, Inventory, MigInstance
from deviceplugin.model.owners import EVERYTHING
from deviceplugin.plugin.policy.answer import NotOfferedError, answer
from deviceplugin.plugin.policy.effective_config import effective_config
from deviceplugin.plugin.policy.offer import offer
from deviceplugin.settings.resolve import resolve
from deviceplugin.settings.table import Settings
from deviceplugin.simulation.host import SimulatedHost
from deviceplugin.simulation.machine import Instance

PLAIN = Inventory(
    platform="nvml",
    gpus=tuple(Gpu(id=f"GPU-{n}", index=str(n), name="Tesla T4" if n else "NVIDIA A100") for n in range(3)),
)


def split(number, *profiles):
    parts = (
        MigInstance(uuid=f"MIG-{number}{n}", index=f"{number}:{n}", gi=n, ci=0, profile=profile)
        for n, profile in enumerate(profiles)
    )
    return Gpu(id=f"GPU-{number}", index=str(number), mig_enabled=True, instances=tuple(parts))


def sliced(*entries, options=""):
    listed = ", ".join(f"{{{entry if 'name: ' in entry[:6] else f'name: gpu, {entry}'}}}" for entry in entries)
    return f"sharing: {{timeSlicing: {{resources: [{listed}], {options}}}}}\n"


def counts(inventory, settings):
    offered = offer(inventory, settings, EVERYTHING)
    return {resource.name.removeprefix("nvidia.com/"): len(resource.devices) for resource in offered}


@pytest.fixture
def config(tmp_path):
    def read(text):
        (tmp_path / "c.yaml").write_text(text)
        resolved = resolve(["files", "plugin"], {"config_file": [str(tmp_path / "c.yaml")]}, {})
        assert not resolved.file.mistakes
        read.notes = resolved.file.notes
        return resolved.settings

    return read


@pytest.fixture
def discover(tmp_path, monkeypatch):
    def scan(name, instances=None):
        monkeypatch.setattr(pynvml, "nvmlLib", None)  # as in a new process
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        settings = Settings(simulate=name, simulate_root=str(tmp_path / name))
        host = SimulatedHost.of(settings)
        if instances:
            with host.changing() as machine:
                machine.gpus[0].mig = instances
        settings = host.apply(settings)
        return discovery_for(settings).scan(HostView(settings), settings)

    return scan


@pytest.mark.parametrize(
    ("strategy", "gpus", "expected"),
    [
        ("none", (split(0, "1g.5gb", "1g.5gb"), PLAIN.gpus[1]), {"gpu": 2}),
        ("single", PLAIN.gpus, {"gpu": 3}),
        ("single", (split(0, "1g.5gb", "1g.5gb"), split(1, "1g.5gb"), split(2)), {"gpu": 3}),
        ("single", (split(0, "1g.5gb"), Gpu(id="GPU-1", index="1", fault="lost")), {"gpu": 2}),
        (
            "mixed",
            (split(0, "1g.5gb", "3g.20gb"), split(2), PLAIN.gpus[1]),
            {"mig-1g.5gb": 1, "mig-3g.20gb": 1, "gpu": 1},
        ),
    ],
)
def test_strategies(strategy, gpus, expected):
    """Each strategy gives NVIDIA's names, and neither an empty nor a lost GPU stops the others."""
    assert counts(Inventory(platform="nvml", gpus=gpus), Settings(mig_strategy=strategy)) == expected


@pytest.mark.parametrize("other", [PLAIN.gpus[1], split(1, "2g.10gb")])
def test_single_needs_like_devices(other):
    """`single` refuses unlike devices and names the remedy, unless they are excluded."""
    inventory = Inventory(platform="nvml", gpus=(split(0, "1g.5gb"), other))
    with pytest.raises(GpuplugError, match="use mig-strategy mixed"):
        effective_config(inventory, Settings(mig_strategy="single"))
    assert counts(inventory, Settings(mig_strategy="single", exclude_devices=("1",))) == {"gpu": 1}


def test_subdivided_and_media_instances(discover):
    """Compute instances and `+me` profiles get names of their own, and the nodes of their own instance."""
    halves = [Instance(uuid=f"MIG-c{ci}", gi=2, slices=3, memory_mib=20096, ci=ci, compute_slices=1) for ci in (0, 1)]
    inventory = discover("mig", [*halves, Instance(uuid="MIG-e", gi=9, slices=1, memory_mib=4864, suffix="+me")])
    settings = Settings(mig_strategy="mixed", device_id_strategy="index", pass_device_specs=True)
    assert counts(inventory, settings) == {"mig-1c.3g.20gb": 2, "mig-1g.5gb.me": 1, "gpu": 1}
    first, second = (answer(offer(inventory, settings, EVERYTHING)[0], [i.uuid], "") for i in halves)
    assert (first.env, second.env) == ({"NVIDIA_VISIBLE_DEVICES": "0:0"}, {"NVIDIA_VISIBLE_DEVICES": "0:1"})
    assert len(first.nodes.keys() - second.nodes.keys()) == 1


def test_several_replicas(config):
    """Replicas of one GPU name it once, and failRequestsGreaterThanOne refuses only requests for several."""
    ids = ["GPU-1::1", "GPU-0::0", "GPU-1::0"]
    (lax,) = offer(PLAIN, config(sliced("replicas: 2")), EVERYTHING)
    assert answer(lax, ids, "").env == {"NVIDIA_VISIBLE_DEVICES": "GPU-1,GPU-0"}
    (strict,) = offer(PLAIN, config(sliced("replicas: 2", options="failRequestsGreaterThanOne: true")), EVERYTHING)
    assert answer(strict, ids[:1], "").env == {"NVIDIA_VISIBLE_DEVICES": "GPU-1"}
    with pytest.raises(NotOfferedError, match="failRequestsGreaterThanOne"):
        answer(strict, ids, "")


def test_jetson(config, discover):
    """A Jetson's replicas are `tegra::N`, and answer as the whole GPU does."""
    inventory = discover("orin")
    (shared,) = offer(inventory, config(sliced("replicas: 2", options="renameByDefault: true")), EVERYTHING)
    assert (shared.name, list(shared.devices)) == ("nvidia.com/gpu.shared", ["tegra::0", "tegra::1"])
    assert answer(shared, [*shared.devices], "") == answer(offer(inventory, Settings(), EVERYTHING)[0], ["tegra"], "")


@pytest.mark.parametrize(
    ("text", "honoured"),
    [
        (sliced("replicas: 4, devices: [0, gpu-2], rename: small"), {"small": 8, "gpu": 1}),
        (
            sliced("replicas: 4, devices: 1, rename: a", "replicas: 2, devices: 1, rename: b"),
            {"a": 4, "b": 2, "gpu": 1},
        ),
        (sliced("replicas: 4") + "resources: {gpus: [{pattern: '*T4', name: t4}]}\n", {"gpu": 4, "t4": 2}),
    ],
)
def test_per_device_config(config, text, honoured):
    """`devices`, `rename` and `resources` count only with perDeviceConfig; without it there is a note."""
    assert counts(PLAIN, config(text)) == {"gpu": 12}
    assert "set gpuplug.perDeviceConfig" in config.notes[0]
    assert counts(PLAIN, config(text + "gpuplug: {perDeviceConfig: true}")) == honoured
    assert config.notes == ()


@pytest.mark.parametrize(
    ("entries", "warning"),
    [
        (["name: gpus, replicas: 2"], "sharing applies to nothing"),
        (["replicas: 2", "replicas: 3"], "has no effect"),
        (["replicas: 2, devices: [0, 7], rename: a"], "has no device 7"),
        (["replicas: 2, devices: 4"], "3 are left"),
        (["replicas: 2, devices: 1"], "a pod may get either"),
    ],
)
def test_likely_mistakes(config, entries, warning):
    """A config that is valid but will surprise gets one warning."""
    (logged,) = effective_config(PLAIN, config(sliced(*entries) + "gpuplug: {perDeviceConfig: true}")).warnings
    assert warning in logged


def test_list_size(config, discover):
    """The longest accepted list fits into 4 MiB; a longer one is refused, and on a reload the last config stays."""
    inventory = discover("pcie")
    last = effective_config(inventory, config(sliced("replicas: 15420")))
    numa = api.TopologyInfo(nodes=[api.NUMANode(ID=1)])
    (resource,) = offer(inventory, last.settings, EVERYTHING)
    devices = [api.Device(ID=key, health="Unhealthy", topology=numa) for key in resource.devices]
    assert 3.9 < api.ListAndWatchResponse(devices=devices).ByteSize() / (1 << 20) <= 4
    too_many = config(sliced("replicas: 15700"))
    with pytest.raises(BadInputError, match="at most 4 MiB"):
        effective_config(inventory, too_many)
    kept = effective_config(inventory, too_many, last)
    assert (msgspec.structs.replace(kept, warnings=()), "at most 4 MiB" in kept.warnings[0]) == (last, True)


def test_another_resource_name_leaves_the_usual_one_unregistered():
    settings = Settings(resource_name="nvidia.com/gpu-plugin")
    assert counts(PLAIN, settings) == {"gpu-plugin": 3}
    assert counts(Inventory(platform="nvml", gpus=()), settings) == {"gpu-plugin": 0}
