"""The image, the manifests and the lab script, in one real kind cluster of two nodes. The tests' order matters."""

import json
import os
import shutil

import pytest

from tests.e2e import rolling
from tests.e2e.cluster import GPUPLUG, run, tools_for, wait_for
from tests.e2e.fleet import gpu_hold
from tests.e2e.lab import (
    AWKWARD_FILE,
    CONTROL_PLANE,
    FIRMWARE,
    IMAGE,
    LISTED_FOLDER,
    MANIFESTS,
    NODES,
    SIMULATED_GPUS,
    SIMULATED_HOST,
    TEGRA,
    TOP,
    WORKER,
    documents,
    simulated_root,
)
from tests.e2e.toolkit import OLD_STYLE, STARTED, lay_out_toolkit

FETCH = "import sys, urllib.request as u; print(u.urlopen(f'http://127.0.0.1:{sys.argv[1]}/metrics').read().decode())"


def restarts(pod):
    return sum(container["restartCount"] for container in pod["status"]["containerStatuses"])


# --simulate


def test_make_lab_ends_with_a_gpu_pod_that_passes(lab):
    for node in NODES:
        assert f"{node}: switched CDI on" in lab.first_run
    assert lab.first_run.count("may open /dev/nvidia") == 1
    assert "PASSED: libcuda.so.1 loads" in lab.first_run


def test_image_is_compiled_and_has_no_build_tools(lab):
    script = """
        for tool in cc gcc pip pip3; do command -v $tool; done
        find /opt/gpuplug -name '*.py' | while read -r path; do
            name=${path##*/}; ls "${path%/*}/__pycache__/${name%.py}".*.pyc >/dev/null
        done"""
    done = lab.run("docker", "run", "--rm", IMAGE, "sh", "-c", script)
    assert done.stdout + done.stderr == ""


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ((), (), "no GPU found"),
        ((), ("--device-id-strategy", "a b"), "is 'a b'"),
        (("--entrypoint", "nvidia-device-plugin"), (), "no GPU found"),
        ((), ("nvidia-device-plugin", "--device-id-strategy", "a b"), "is 'a b'"),
    ],
)
def test_image_runs_the_plugin_as_nvidias_is_run(lab, options, arguments, message):
    done = lab.run("docker", "run", "--rm", *options, IMAGE, *arguments, check=False)
    assert done.returncode and message in done.stderr


def test_simulating_again_restarts_nothing(lab):
    before = lab.containerd_starts()
    assert lab.enable("--simulate", SIMULATED_HOST).stdout.count("CDI is on already") == len(NODES)
    assert lab.containerd_starts() == before
    lab.wait_allocatable(SIMULATED_GPUS, SIMULATED_GPUS)


def test_cdi_is_switched_on_where_containerd_1_7_leaves_it_off(lab):
    """Only the script's questions go to 1.7, which is first on PATH. The node's service stays as it is."""
    old, config = "/usr/local/bin/containerd", "/etc/containerd/config.toml"
    lab.run("docker", "cp", "--follow-link", tools_for("containerd1") / "bin/containerd", f"{WORKER}:{old}")
    lab.on(WORKER, "sed", "-i", "/enable_cdi/d", config)

    assert "switched CDI on" in lab.enable("--simulate", SIMULATED_HOST, "--node", WORKER).stdout

    assert "enable_cdi = true" in lab.on(WORKER, old, "config", "dump")
    lab.on(WORKER, "rm", old)


def test_script_names_what_is_missing(lab, tmp_path):
    for arguments, message in (
        (["other; true"], "no kind cluster named 'other; true'"),
        (["--node", "absent"], f"no node 'absent'; it has {WORKER} {CONTROL_PLANE}"),
        (["--driver-root", tmp_path], "no NVIDIA driver"),
        (["--runtime", "nvidia"], "--runtime nvidia needs nvidia-ctk"),
    ):
        done = lab.enable(*arguments, check=False)
        assert done.returncode and message in done.stderr
        assert done.stdout == ""


def test_doctor_and_metrics_answer_in_the_pod(lab):
    lab.wait_rolled_out()
    lab.in_plugin_pod(WORKER, "gpuplug", "doctor")
    for container in lab.plugin_pods()[WORKER]["spec"]["containers"]:
        port = container["ports"][0]["containerPort"]
        assert "\ngpuplug_" in lab.in_plugin_pod(WORKER, "python3", "-c", FETCH, port).stdout


def test_ten_upgrades_fail_no_pod_and_disturb_no_hold(lab):
    lab.in_plugin_pod(WORKER, "gpuplug", "hold", "kept", "--gpu", "0", "--timeout", "60")
    lab.wait_allocatable(SIMULATED_GPUS - 1)

    def hold():
        files = lab.on(WORKER, "stat", "-c", "%i %Y", "/etc/cdi/gpuplug-kept.json", "/run/gpuplug/allocations/kept.env")
        return files, lab.on(WORKER, "grep", '"kept"', "/var/lib/gpuplug/events.jsonl")

    before = hold()
    with rolling.only_on_the_worker(lab):
        with rolling.gpu_pods_without_pause(lab) as outcomes:
            logs = [rolling.roll(lab, number) for number in range(10)]
        assert hold() == before

    print(f"with maxSurge 1: {dict(outcomes)}")
    assert outcomes.keys() == {"Succeeded"} and outcomes["Succeeded"] >= 10
    assert not [log for log in logs if "the kubelet is not watching" in log or "standing by" not in log]
    lab.wait_allocatable(SIMULATED_GPUS - 1)
    lab.in_plugin_pod(WORKER, "gpuplug", "release", "kept", "--timeout", "60")
    lab.wait_allocatable(SIMULATED_GPUS)


@pytest.mark.skipif(not os.environ.get("THOROUGH"), reason="only for comparison: set THOROUGH=1")
def test_ten_upgrades_without_a_surge_fail_pods(lab):
    """It also shows that the test above can see a gap."""
    with rolling.only_on_the_worker(lab, surge=False), rolling.gpu_pods_without_pause(lab) as outcomes:
        for number in range(10):
            rolling.roll(lab, number)
    print(f"with maxSurge 0: {dict(outcomes)}")
    assert outcomes["UnexpectedAdmissionError"]


def test_hold_by_kubectl_exec_evicts_and_leaves_an_env_file_on_the_host(lab):
    lab.kubectl("-n", "kube-system", "set", "env", "daemonset/gpuplug", "GPUPLUG_STUCK_AFTER=1")
    before = lab.start_sleeper("tenant", SIMULATED_GPUS)
    lab.wait_rolled_out()
    assert lab.pod("tenant")["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    hold = "gpuplug", "hold", "train", "--gpu", "1", "--timeout", "60"
    budget = "poddisruptionbudget", "all"
    lab.kubectl("label", "pod", "tenant", "kept=yes")
    lab.kubectl("create", *budget, "--selector", "kept=yes", "--min-available", "1")
    lab.in_plugin_pod(WORKER, *hold, "--no-wait")
    wait_for("a warning on the node", lambda: lab.get("events", "--field-selector", "reason=KubernetesReleaseStuck"))
    assert "deletionTimestamp" not in lab.pod("tenant")["metadata"]

    lab.kubectl("delete", *budget)
    lab.in_plugin_pod(WORKER, *hold)

    wait_for("the evicted pod to go", lambda: lab.pod("tenant") is None)
    assert "CUDA_VISIBLE_DEVICES=GPU-" in lab.on(WORKER, "cat", "/run/gpuplug/allocations/train.env")
    assert json.loads(lab.on(WORKER, "cat", "/etc/cdi/gpuplug-train.json"))["kind"] == "gpuplug.dev/gpu"
    lab.wait_allocatable(SIMULATED_GPUS - 1)
    lab.in_plugin_pod(WORKER, "gpuplug", "release", "train", "--timeout", "60")
    lab.wait_allocatable(SIMULATED_GPUS)


def test_job_on_the_host_keeps_a_nodes_gpu(lab):
    """It is outside the node's PID namespace, and has not opened the GPU."""
    lab.in_plugin_pod(WORKER, "gpuplug", "hold", "outside", "--gpu", "0", "--timeout", "60")
    variables = lab.on(WORKER, "cat", "/run/gpuplug/allocations/outside.env").splitlines()
    pid = lab.run("env", *variables, "sh", "-c", "sleep 600 </dev/null >/dev/null 2>&1 & echo $!").stdout.strip()
    try:
        said = lab.in_plugin_pod(WORKER, "gpuplug", "release", "outside", "--timeout", "2", check=False).stderr
    finally:
        lab.run("kill", pid)
    assert f"host process {pid} (sleep) of hold outside still runs" in said
    lab.wait_allocatable(SIMULATED_GPUS)


def test_node_is_labelled_under_the_shipped_rbac(lab):
    wait_for("the label", lambda: lab.get("node", WORKER)["metadata"]["labels"].get("nvidia.com/gpu.count") == "4")


def test_hold_with_limits_from_the_daemonset(lab):
    """Simulated hardware keeps a slice as a record. Real hardware needs cgroup v2, or is told so."""
    hold = "gpuplug", "hold", "sized", "--gpu", "2", "--timeout", "60", "--memory"
    assert "resources-exhausted" in lab.in_plugin_pod(WORKER, "sh", "-c", " ".join([*hold, "9Ti", "2>&1; true"])).stdout
    lab.in_plugin_pod(WORKER, *hold, "1Gi")
    assert "GPUPLUG_CGROUP_PARENT=gpuplug-alloc-sized.slice" in lab.on(
        WORKER, "cat", "/run/gpuplug/allocations/sized.env"
    )
    lab.in_plugin_pod(WORKER, "gpuplug", "release", "sized", "--timeout", "60")
    lab.wait_allocatable(SIMULATED_GPUS)

    ask = "from deviceplugin.agent.systemd import SystemdSlices as S; print(S('/proc').unavailable())"
    answer = lab.in_plugin_pod(WORKER, "/opt/gpuplug/bin/python", "-c", ask).stdout
    on_v2 = "cgroup.controllers" in lab.on(WORKER, "ls", "/sys/fs/cgroup")
    assert answer.startswith("None" if on_v2 else "limits need cgroup v2")


def test_borrow_works_on_the_node(lab):
    sources = lab.run("docker", "run", "--rm", IMAGE, "cat", "/etc/apt/sources.list").stdout
    python = """cat >/etc/apt/sources.list; rm -f /etc/apt/sources.list.d/*
        apt-get -qq update; apt-get -qq install --no-install-recommends python3"""
    lab.on(WORKER, "sh", "-ec", python, stdin=sources)
    lab.run("sh", "-ec", f"docker run --rm {IMAGE} tar -C /opt -c gpuplug | docker exec -i {WORKER} tar -C /opt -x")
    lab.start_sleeper("tenant", SIMULATED_GPUS)

    borrow = "/opt/gpuplug/bin/gpuplug", "borrow", "--gpu", "2", "--timeout", "60", "--"
    assert lab.on(WORKER, *borrow, "printenv", "CUDA_VISIBLE_DEVICES").startswith("GPU-")

    wait_for("the evicted pod to go", lambda: lab.pod("tenant") is None)
    lab.start_sleeper("successor", SIMULATED_GPUS)


def test_the_pod_publishes_its_node_and_binds_a_gpuhold(lab):
    lab.kubectl("wait", "--for=condition=Ready", f"gpunode/{WORKER}")
    gpus = lab.get("gpunode", WORKER)["status"]["gpus"]
    assert len(gpus) == SIMULATED_GPUS
    lab.apply([gpu_hold("lent", WORKER, devices=[gpus[0]["id"]])])
    lab.kubectl("wait", "--for=condition=Bound", "--timeout=100s", "gpuhold/lent")
    lab.wait_allocatable(SIMULATED_GPUS - 1, SIMULATED_GPUS)
    lab.kubectl("delete", "gpuhold", "lent")


def test_dra_manifest_takes_the_gpus_over_from_the_plugin(lab):
    """As shipped, but for the simulated host and the pods' image and node."""
    objects = documents("dra.yaml")
    (daemon_set,) = (one for one in objects if one["kind"] == "DaemonSet")
    for container in daemon_set["spec"]["template"]["spec"]["containers"]:
        container["env"].append({"name": "GPUPLUG_SIMULATE", "value": SIMULATED_HOST})
    example = documents("examples/dra/claim-per-pod.yaml")
    for pod in (one for one in example if one["kind"] == "Pod"):
        pod["spec"]["containers"][0]["image"] = IMAGE  # the nodes can pull nothing
        pod["spec"]["nodeSelector"] = rolling.ON_THE_WORKER
    lab.apply([*objects, *example])

    for name in ("own-gpu-1", "own-gpu-2"):
        lab.wait_phase(name, "Running")
        assert len(lab.kubectl("exec", name, "--", "sh", "-c", "ls /dev/nvidia[0-9]*").split()) == 1
    lab.wait_rolled_out()
    lab.wait_allocatable(0, 0)
    lab.in_plugin_pod(WORKER, "gpuplug", "doctor")
    assert [restarts(pod) for pod in lab.plugin_pods().values()] == [0, 0]

    # An upgrade leaves the slices as they are, and the new driver prepares claims.
    def slices():
        found = lab.get("resourceslices", "--field-selector", f"spec.nodeName={WORKER}")["items"]
        return [(one["metadata"]["uid"], one["metadata"]["resourceVersion"]) for one in found]

    before = slices()
    with rolling.only_on_the_worker(lab):
        rolling.roll(lab, 0)
        lab.kubectl("delete", "pod", "own-gpu-1")
        lab.apply(example)
        lab.wait_phase("own-gpu-1", "Running")
        assert slices() == before


def test_controller_runs_unprivileged_and_publishes_nothing_while_the_gate_is_off(lab):
    """The fabric's, as shipped. Its back end is a command that lists what the Secret holds."""
    own = "-n", "gpuplug-fabric"
    objects = [one for one in documents("fabric.yaml") if one["kind"] != "DaemonSet"]
    lab.apply(one for one in objects if one["kind"] != "Deployment")
    gpus = {"version": 1, "gpus": [{"id": "0", "state": "free", "uuid": "GPU-0fd630f1-f29d-4da9-953f-48f1a09f76b5"}]}
    command = ["sh", "-c", "cat /etc/gpuplug-credentials/list"]
    file = {"command": command, "pools": [{"name": "rack", "nodeSelector": {"rack": "1"}}]}
    lab.kubectl(*own, "create", "secret", "generic", own[1], f"--from-literal=list={json.dumps(gpus)}")
    lab.kubectl(*own, "create", "configmap", own[1], f"--from-literal=fabric.yaml={json.dumps(file)}")
    lab.apply(one for one in objects if one["kind"] == "Deployment")

    def log():
        return lab.kubectl(*own, "logs", "-l", "app.kubernetes.io/name", "--tail=-1", check=False)

    wait_for("the reason", lambda: "turn the feature gate DRADeviceBindingConditions on" in log())
    wait_for("the standby", lambda: lab.get(*own, "deployment", own[1])["status"].get("readyReplicas") == 1)
    assert "cannot" not in log()
    shown = lab.kubectl(*own, "exec", f"deployment/{own[1]}", "--", "gpuplug", "status", "--fabric")
    assert "no fabric GPU is published" in shown
    lab.kubectl("delete", "namespace", own[1], "--wait=false")


@pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")
def test_chart_follows_a_node_label_and_its_config_file(lab, tmp_path):
    lab.uninstall()
    host = shutil.copy(TOP / "deviceplugin/simulation/hosts/t4.yaml", tmp_path / "mine.yaml")
    setting = lab.enable("--simulate", host).stdout.split("GPUPLUG_SIMULATE=")[1].strip()
    config = {"flags": {"plugin": {"deviceListStrategy": "cdi-cri"}}, "gpuplug": {"simulate": setting}}
    values = {"nodeSelector": {"gpu-plugin": "gpuplug"}, "config": {"map": {"mine": json.dumps(config)}}}
    helm = "helm", "--namespace", "kube-system"
    lab.run(*helm, "install", "chart", MANIFESTS / "helm/gpuplug", "--values", "-", stdin=json.dumps(values))

    lab.kubectl("label", "node", WORKER, "gpu-plugin=gpuplug")
    lab.wait_allocatable(1, 0)
    before = lab.start_sleeper("tenant", 1)
    lab.kubectl("exec", "tenant", "--", "test", "-c", "/dev/nvidia0")

    lab.kubectl("label", "node", WORKER, "gpu-plugin=none", "--overwrite")
    lab.wait_allocatable(0, 0)
    assert lab.pod("tenant")["status"]["containerStatuses"] == before["status"]["containerStatuses"]
    lab.run(*helm, "uninstall", "chart")


# A node with no GPU


def test_manifest_is_ready_and_quiet_on_a_node_with_no_driver(lab):
    lab.uninstall()
    lab.kubectl("apply", "--kustomize", MANIFESTS)
    lab.wait_rolled_out()
    assert [restarts(pod) for pod in lab.plugin_pods().values()] == [0, 0]
    assert lab.allocatable() == (0, 0)
    assert lab.plugin_log(WORKER).count("no GPU found") == 2  # once from each container


# A Jetson


def test_jetson_files_arrive_as_they_are_and_only_once(lab):
    lab.uninstall()
    links = {f"{TEGRA}/libcuda.so": "libcuda.so.1", "/usr/lib/aarch64-linux-gnu/tegra": "nvidia"}
    as_a_file, as_a_folder = links
    lab.on(WORKER, "mkdir", "-p", TEGRA, f"{as_a_folder}/left")  # what a copy that follows links leaves
    lab.on(WORKER, "touch", as_a_file)
    before = lab.containerd_starts()

    assert lab.enable().stdout.count("copied the driver's") == len(NODES)
    assert lab.enable().stdout.count("files are up to date") == len(NODES)

    assert lab.containerd_starts() == before
    for node in NODES:
        assert lab.on(node, "readlink", *links).split() == list(links.values())
        assert lab.on(node, "cat", *FIRMWARE, AWKWARD_FILE, f"{LISTED_FOLDER}/deep/table.bin") == (
            "firmware" * 2 + "data" * 2
        )
    assert not (TOP / "injected").exists()


def test_one_node_of_a_jetson_advertises_its_gpu(lab):
    lab.kubectl("apply", "--filename", MANIFESTS / "gpuplug.yaml")
    lab.wait_rolled_out()
    lab.wait_allocatable(1)
    assert "may open /dev/nvhost-gpu" in lab.run_example("simulated-check")
    assert "offering 0 x nvidia.com/gpu" in lab.plugin_log(CONTROL_PLANE)
    assert "rebuilt" not in lab.plugin_log(CONTROL_PLANE)  # the script's ledger is a valid one
    assert f"{WORKER} advertises" in lab.enable("--node", CONTROL_PLANE).stdout
    assert lab.allocatable() == (1, 0)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_cuda_examples_run_and_a_simulated_driver_does_not_pass(lab):
    done = lab.make_lab(check=False)
    assert "FAILED: no GPU" in done.stdout
    assert done.returncode and "the pod cuda-check is Failed" in done.stderr

    assert "PASSED: no GPU" in lab.run_example("no-gpu")
    lab.run_example("inspect", "Running")
    lab.kubectl("exec", "inspect", "--", "test", "-c", "/dev/nvhost-gpu", "-a", "-f", f"{TEGRA}/libcuda.so")


def test_a_second_cluster_is_refused_the_same_gpu(lab):
    labels = "--label", "io.x-k8s.kind.cluster=second", "--label", "io.x-k8s.kind.role=control-plane"
    lab.run("docker", "run", "--detach", "--name", "second", *labels, "busybox", "sleep", "600")
    done = lab.enable("second", check=False)
    lab.run("docker", "rm", "--force", "second")
    assert done.returncode == 1 and f"{WORKER}, a node of another cluster, advertises" in done.stderr


def test_plugin_only_manifest_serves_without_an_account(lab):
    lab.uninstall()
    lab.kubectl("delete", "--filename", MANIFESTS / "gpuplug.yaml", "--ignore-not-found", "--wait=false")
    lab.kubectl("apply", "--kustomize", MANIFESTS / "plugin-only")
    assert "PASSED" in lab.run_example("simulated-check")
    assert lab.allocatable() == (1, 0)


def test_default_run_says_that_the_two_mount_daemonset_needs_more(lab):
    said = lab.enable().stdout
    assert "--runtime nvidia" in said and "DEVICE_LIST_STRATEGY=cdi-cri and the host's /var/run/cdi" in said


def test_script_restarts_a_containerd_whose_config_was_edited(lab):
    before = lab.containerd_starts()
    lab.on(WORKER, "sh", "-c", "echo '# edited by hand' >>/etc/containerd/config.toml")

    assert f"{WORKER}: restarted containerd" in lab.enable().stdout

    assert [old == new for old, new in zip(before, lab.containerd_starts(), strict=True)] == [False, True]


def test_nvidias_runtime_becomes_the_default_once_with_old_and_new_toolkits(lab, tmp_path):
    lab.uninstall()
    lab.add_to_host(lay_out_toolkit(tmp_path), "etc", "usr")
    lab.on(CONTROL_PLANE, "touch", OLD_STYLE)
    before = lab.containerd_starts()

    lab.enable("--runtime", "nvidia")
    after = lab.containerd_starts()
    assert "gives them none" not in lab.enable("--runtime", "nvidia").stdout

    assert not set(before) & set(after)
    assert lab.containerd_starts() == after
    assert [lab.on(node, "find", "/etc/containerd", "-name", "99-nvidia.toml") != "" for node in NODES] == [True, False]
    assert 'ldconfig = "@/sbin/ldconfig"\n' in lab.on(WORKER, "cat", "/etc/nvidia-container-runtime/config.toml")


def test_swapping_only_the_image_of_a_jetson_daemonset_works(lab):
    env = {
        "DEVICE_DISCOVERY_STRATEGY": "tegra",
        "NVIDIA_DRIVER_ROOT": "/",
        "DRIVER_ROOT_CTR_PATH": "/driver-root",
        "FAIL_ON_INIT_ERROR": "true",
    }
    sockets, labels = "/var/lib/kubelet/device-plugins", {"app.kubernetes.io/name": "nvidia-device-plugin"}
    container = {
        "name": "nvidia-device-plugin-ctr",
        "image": IMAGE,
        "env": [{"name": name, "value": value} for name, value in env.items()],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [
            {"name": "sockets", "mountPath": sockets},
            {"name": "root", "mountPath": "/driver-root", "readOnly": True},
        ],
    }
    volumes = [{"name": "sockets", "hostPath": {"path": sockets}}, {"name": "root", "hostPath": {"path": "/"}}]
    daemon_set = {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": "nvidia-device-plugin", "namespace": "kube-system", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container], "volumes": volumes}},
        },
    }
    lab.apply([daemon_set])
    lab.wait_rolled_out("nvidia-device-plugin")
    lab.wait_allocatable(1)
    wait_for("the other node's plugin", lambda: "offering 0 x nvidia.com/gpu" in lab.plugin_log(CONTROL_PLANE))
    assert "NVIDIA's runtime is the default" in lab.in_plugin_pod(WORKER, "gpuplug", "doctor").stdout

    runtime_class, pod = documents("examples/runtime-class.yaml")
    pod["spec"]["containers"][0] |= {"image": IMAGE, "command": ["printenv", "NVIDIA_VISIBLE_DEVICES"]}
    lab.apply([runtime_class, pod])
    lab.wait_phase("runtime-class", "Succeeded")
    assert lab.kubectl("logs", "runtime-class") == "0\n"
    assert '"NVIDIA_VISIBLE_DEVICES=0"' in lab.on(WORKER, "cat", STARTED)
    assert [restarts(pod) for pod in lab.plugin_pods().values()] == [0, 0]


# Discrete GPUs


def test_a_node_gets_all_that_a_discrete_gpus_spec_names(lab, tmp_path):
    root = simulated_root("t4", tmp_path / "t 4")
    spec = json.loads(run(GPUPLUG, "cdi", "generate", "--simulate", "t4", "--simulate-root", root).stdout)
    edits = [spec["containerEdits"], *(device["containerEdits"] for device in spec["devices"])]
    needed = {
        item["hostPath"].removeprefix(str(root))
        for part in edits
        for item in (*part.get("mounts", ()), *part.get("deviceNodes", ()))
        if "/dev/dri/" not in item["hostPath"]
    }
    assert {"/dev/nvidia-uvm", "/usr/bin/nvidia-smi"} < needed

    assert "copied" in lab.enable("--node", WORKER, "--driver-root", root).stdout
    assert "up to date" in lab.enable("--node", WORKER, "--driver-root", root).stdout

    lab.on(WORKER, "ls", "--dereference", *needed)
    assert "libnvidia-ml.so.1 " in lab.on(WORKER, "ldconfig", "--print-cache")
    assert lab.on(WORKER, "find", "/etc", "-maxdepth", "1", "-name", "nv_tegra_release") == ""

    (root / "dev/nvidia-uvm").unlink()
    assert "nvidia-modprobe" in lab.enable("--driver-root", root, check=False).stderr
