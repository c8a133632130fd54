"""Prepare and Unprepare, through the driver's socket."""

import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from deviceplugin.kubelet.api import dra_pb2, registration_pb2
from deviceplugin.kubelet.channel import dial, listener_pid
from deviceplugin.simulation.kubelet import wait_for
from deviceplugin.simulation.machine import Companion
from tests.support.dra import ALL_GATES, config

SMALL, NEXT, HALF = "gpu-0-mig-1g10gb-19-0", "gpu-0-mig-1g10gb-19-1", "gpu-0-mig-3g40gb-9-0"


def test_registration_names_the_service_socket_and_returns_when_deleted(hopper):
    path = hopper.folder / "registry/gpu.nvidia.com-reg.sock"
    path.unlink()
    wait_for(lambda: listener_pid(str(path)), "a new socket")
    with dial(str(path)) as channel:
        answer = channel.unary_unary("/pluginregistration.Registration/GetInfo")(b"", timeout=10)
    info = registration_pb2.PluginInfo.FromString(answer)
    assert (info.type, info.name, info.endpoint) == ("DRAPlugin", "gpu.nvidia.com", hopper.socket)
    assert list(info.supported_versions) == ["v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"]
    hopper.register()  # as the kubelet does next


def test_a_claim_gets_its_own_gpus_and_a_repeat_needs_no_api_server(hopper):
    claim = hopper.claim("gpu-1", "gpu-2", request="main/big")
    first, second = hopper.prepare(claim)
    assert (list(first.request_names), first.pool_name, first.device_name) == (["main"], "node", "gpu-1")
    assert list(second.cdi_device_ids) == [f"k8s.gpu.nvidia.com/claim={claim.uid}-gpu-2"]
    assert [n for n in hopper.nodes(claim, "gpu-1") if "dri" not in n] == ["/dev/nvidia1"]
    assert "/dev/nvidiactl" in hopper.nodes(claim, None)
    assert "NVIDIA_VISIBLE_DEVICES=void" in hopper.edits(claim)[None]["env"]
    hopper.spec_file(claim).unlink()
    wait_for(hopper.spec_file(claim).exists, "the spec to be mended")
    hopper.delete(claim)
    assert list(hopper.prepare(claim)) == [first, second]
    hopper.unprepare(claim)
    hopper.unprepare(claim)
    assert not hopper.spec_file(claim).exists()
    assert not hopper.paths.claims.exists()


def test_each_claim_has_its_own_answer(hopper):
    good, renewed = hopper.claim("gpu-0"), hopper.claim("gpu-1")
    renewed.uid = str(uuid.uuid4())
    odd = dra_pb2.Claim(namespace="ml", name=good.name, uid="../../x")
    wrong = hopper.claim("gpu-2", configs=[config("GpuConfig", sharin={})])
    errors = [answer.error for answer in hopper.ask("Prepare", renewed, odd, wrong, hopper.claim(), good)]
    for error, message in zip(
        errors, ["no longer exists", "is no UID", "unknown field `sharin`", "not allocated", ""], strict=True
    ):
        assert message in error
    assert list(hopper.records()) == [good.uid]


def test_a_held_device_is_handed_on_only_after_unprepare(hopper):
    """As after a forced deletion, when the scheduler is ahead of the kubelet. Admin access does not wait."""
    first, second, admin = hopper.claim("gpu-0"), hopper.claim("gpu-0"), hopper.claim("gpu-0", adminAccess=True)
    hopper.prepare(first)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(hopper.prepare, second)
        wait_for(lambda: any(second.name in path for _, path in hopper.api.requests), "the second Prepare")
        hopper.prepare(admin)
        assert set(hopper.records()) == {first.uid, admin.uid}
        hopper.unprepare(first)
        assert waiting.result()[0].device_name == "gpu-0"


def test_a_claim_that_is_allocated_again_gets_its_new_device(hopper):
    claim = hopper.claim("gpu-0")
    hopper.prepare(claim)
    assert hopper.prepare(hopper.claim("gpu-3", name=claim.name, uid=claim.uid))[0].device_name == "gpu-3"
    assert set(hopper.edits(claim)) == {"gpu-3", None}


def test_a_forced_hold_takes_the_spec_away(hopper):
    hopper.prepare(claim := hopper.claim("gpu-0"))
    hopper.own("hold", 0)
    wait_for(lambda: not hopper.spec_file(claim).exists(), "the spec to go")


def test_mig_instances_are_made_and_destroyed_and_the_last_turns_the_mode_off(hopper):
    published = hopper.devices()
    first, second = hopper.claim(SMALL), hopper.claim(NEXT)
    hopper.prepare(first)
    hopper.prepare(second)
    assert len(hopper.card(0).mig) == 2
    caps = [{n for n in hopper.nodes(c, d) if "caps" in n} for c, d in ((first, SMALL), (second, NEXT))]
    assert [len(caps[0]), len(caps[0] | caps[1])] == [2, 4]
    hopper.prepare(admin := hopper.claim(NEXT, adminAccess=True))
    assert hopper.nodes(admin, NEXT) == hopper.nodes(second, NEXT)
    assert "changes no hardware" in hopper.refusal(hopper.claim(HALF, adminAccess=True))
    hopper.unprepare(first, admin)
    assert len(hopper.card(0).mig) == 1
    assert hopper.devices() == published
    hopper.unprepare(second)
    assert hopper.card(0).mig is None


def test_a_mig_instance_goes_although_another_of_our_processes_has_nvml_open(make_rig):
    rig = make_rig("h100")
    with rig.host.changing() as machine:
        machine.mig_held_by_clients = True
    rig.own()
    rig.kubelet.start()
    rig.start("serve")
    wait_for(lambda: "GPU 0 is" in rig.log("serve"), "the plugin to open NVML")
    rig.start_driver(ALL_GATES)
    rig.prepare(claim := rig.claim(SMALL))
    rig.unprepare(claim)
    assert rig.card(0).mig is None


def test_a_failed_step_is_rolled_back(hopper):
    hopper.fault("fail", "nvmlGpuInstanceCreateComputeInstance", "23")
    try:
        assert "cannot create a compute instance" in hopper.refusal(hopper.claim("gpu-1", SMALL))
    finally:
        hopper.fault("resume", "nvmlGpuInstanceCreateComputeInstance")
    assert (hopper.card(0).mig, hopper.card(0).bare_mig, hopper.records()) == (None, [], {})


def test_time_slices_and_mps_are_set_and_undone(hopper):
    sliced = config("GpuConfig", "r0", sharing={"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}})
    limits = {"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "1Gi"}
    limits["defaultPerDevicePinnedMemoryLimit"] = {"1": "2Gi"}
    mps = config("GpuConfig", source="FromClass", sharing={"strategy": "MPS", "mpsConfig": limits})
    hopper.prepare(claim := hopper.claim("gpu-0", "gpu-1", "gpu-2", configs=[sliced, mps]))
    assert [(hopper.card(n).time_slice, hopper.card(n).compute_mode) for n in range(3)] == [(3, 0), (0, 3), (0, 3)]
    (variable,) = hopper.edits(claim)["gpu-1"]["env"]
    pipe = variable.removeprefix("CUDA_MPS_PIPE_DIRECTORY=")
    assert {mount["containerPath"] for mount in hopper.edits(claim)["gpu-2"]["mounts"]} == {pipe, "/dev/shm"}
    assert "env" not in hopper.edits(claim)["gpu-0"]
    control = hopper.folder / pipe / "control"
    for message in ("percentage 50", "mem_limit 0 1024M", "mem_limit 1 2048M"):
        assert message in control.read_text()
    control.unlink()
    hopper.own()  # starts a reconcile
    wait_for(lambda: control.exists() and "2048M" in control.read_text(), "a new daemon")
    hopper.unprepare(claim)
    assert {(hopper.card(n).time_slice, hopper.card(n).compute_mode) for n in range(3)} == {(0, 0)}
    assert not os.path.exists(pipe)


@pytest.mark.parametrize(
    ("iommu", "nodes"),
    [
        ({}, ["/dev/vfio/"]),
        ({"backendPolicy": "PreferIommuFD", "enableAPIDevice": True}, ["/dev/iommu", "/dev/vfio/devices/vfio"]),
    ],
)
def test_vfio_binds_and_gives_back(hopper, iommu, nodes):
    published = hopper.devices()
    hopper.prepare(claim := hopper.claim("gpu-vfio-3", configs=[config("VfioDeviceConfig", iommu=iommu)]))
    assert hopper.card(3).bound_to == "vfio-pci"
    assert [node.rstrip("0123456789") for node in hopper.nodes(claim, "gpu-vfio-3")] == nodes
    assert set(hopper.edits(claim)[None]) == {"env"}
    hopper.prepare(hopper.claim("gpu-0"))
    assert hopper.devices() == published
    hopper.unprepare(claim)
    assert hopper.card(3).bound_to == "nvidia"
    hopper.prepare(hopper.claim("gpu-3"))


def test_vfio_names_whoever_keeps_the_gpu_open(hopper):
    pid = hopper.kubelet.proc.spawn("dcgm-exporter")
    (hopper.kubelet.proc.root / f"{pid}/fd/3").symlink_to("/dev/nvidia2")
    assert f"kept open by {pid} (dcgm-exporter)" in hopper.refusal(hopper.claim("gpu-vfio-2"))
    hopper.kubelet.proc.end(pid)
    assert (hopper.card(2).bound_to, hopper.records()) == ("nvidia", {})


def test_vfio_turns_persistence_off_for_its_gpu_alone_and_on_again_even_after_a_kill(make_rig):
    rig = make_rig("h100")
    rig.fault("persist")
    rig.own()
    rig.start_driver(ALL_GATES)
    rig.prepare(claim := rig.claim("gpu-vfio-1"))
    assert [rig.card(position).persistent for position in range(3)] == [True, False, True]
    rig.kill_driver()
    rig.start_driver(ALL_GATES)
    rig.unprepare(claim)
    assert (rig.card(1).bound_to, rig.card(1).persistent) == ("nvidia", True)


def test_a_kill_after_any_step_is_rolled_back_by_the_next_driver(make_rig):
    rig = make_rig("h100")
    audio = Companion(pci="0000:18:00.1", kind="audio", bound_to="snd_hda_intel")
    with rig.host.changing() as machine:
        machine.gpus[0].companions = [audio]
    rig.own()
    rig.start_driver(ALL_GATES)
    steps = {
        "nvmlDeviceSetMigMode": (SMALL, lambda card: card.mig is not None),
        "nvmlDeviceCreateGpuInstanceWithPlacement": (SMALL, lambda card: card.bare_mig),
        "nvmlGpuInstanceCreateComputeInstance": (SMALL, lambda card: card.mig),
        "snd_hda_intel/unbind": ("gpu-vfio-0", lambda card: card.companions[0].bound_to is None),
        "nvidia/unbind": ("gpu-vfio-0", lambda card: card.bound_to is None),
        "vfio-pci/bind": ("gpu-vfio-1", lambda _: rig.card(1).bound_to == "vfio-pci"),
    }
    for call, (device, has_acted) in steps.items():
        rig.fault("stall-after", call)
        with ThreadPoolExecutor() as pool:
            asked = pool.submit(rig.prepare, rig.claim(device))
            wait_for(lambda has_acted=has_acted: has_acted(rig.card(0)), call)
            rig.kill_driver()
            assert isinstance(asked.exception(), grpc.RpcError)
        assert rig.records()
        rig.fault("resume", call)
        rig.start_driver(ALL_GATES)
        wait_for(lambda: not rig.records(), "the rollback")
        assert (rig.card(0).mig, rig.card(0).bare_mig, rig.card(0).bound_to) == (None, [], "nvidia")
        assert (rig.card(0).companions, rig.card(1).bound_to) == ([audio], "nvidia")


def test_a_restart_keeps_claims_and_a_reboot_prepares_them_again(make_rig):
    rig = make_rig("h100")
    rig.own()
    rig.start_driver(ALL_GATES).prepare(claim := rig.claim(HALF))
    made = rig.card(0).mig
    rig.kill_driver()
    rig.start_driver(ALL_GATES).prepare(claim)
    assert rig.card(0).mig == made
    rig.kill_driver()
    rig.fault("reboot")
    rig.start_driver(ALL_GATES)
    wait_for(lambda: not rig.spec_file(claim).exists(), "the old spec to go")
    rig.prepare(claim)
    assert len(rig.card(0).mig) == 1


def test_a_damaged_checkpoint_offers_nothing_until_its_claims_have_ended(make_rig):
    rig = make_rig("t4")
    rig.own()
    rig.start_driver().publishes("gpu-0")
    rig.prepare(claim := rig.claim("gpu-0"))
    rig.kill_driver()
    rig.paths.claims.write_text("{")
    rig.start_driver().publishes()
    assert "claims.json is damaged" in rig.refusal(rig.claim("gpu-0"))
    assert (rig.paths.claims.read_text(), rig.spec_file(claim).exists()) == ("{", True)
    rig.unprepare(claim)
    rig.publishes("gpu-0")
    assert [path.read_text() for path in rig.paths.claims.parent.glob("claims.json*")] == ["{"]


def test_a_second_driver_is_refused(hopper):
    done = hopper.run("dra")
    assert (done.returncode, "another `gpuplug dra` is running" in done.stderr) == (1, True)
    hopper.prepare(hopper.claim("gpu-0"))


def test_a_claim_that_is_allocated_the_same_gpu_again_gets_its_new_config(hopper):
    """Its DeviceClass can change in between."""
    mps = config("GpuConfig", source="FromClass", sharing={"strategy": "MPS"})
    hopper.prepare(claim := hopper.claim("gpu-1", configs=[mps]))
    assert hopper.card(1).compute_mode == 3
    hopper.prepare(hopper.claim("gpu-1", name=claim.name, uid=claim.uid, pods=["later"]))
    assert hopper.card(1).compute_mode == 0
    assert "CUDA_MPS" not in hopper.spec_file(claim).read_text()
