"""The pinned requirements, the lab script's arguments and the CUDA check. None of it needs Docker."""

import configparser
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

TOP = Path(__file__).resolve().parents[2]


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture
def setup():
    parser = configparser.ConfigParser()
    parser.read(TOP / "setup.cfg")
    return parser


def test_pins_satisfy_setup_cfg(setup):
    lines = (line.partition("==") for line in (TOP / "requirements.txt").read_text().splitlines()[1:])
    pins = {canonicalize_name(name): version for name, _, version in lines}
    for wanted in map(Requirement, setup["options"]["install_requires"].strip().splitlines()):
        if wanted.marker is None or wanted.marker.evaluate({"python_version": "3.11"}):  # the image's
            assert pins[canonicalize_name(wanted.name)] in wanted.specifier, "run scripts/pin-requirements.sh"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 1, "docker is not on PATH"),
        (["--simulate=a100", "lab"], 1, "docker is not on PATH"),
        (["--nodes", "a"], 2, "unknown option --nodes"),
        (["--node"], 2, "--node needs a value"),
        (["one", "two"], 2, "name one cluster"),
        (["--runtime", "crun"], 2, "allowed: cdi, nvidia"),
        (["--simulate", "h9000"], 2, "allowed: a100 "),
        (["--simulate", "absent.yaml"], 2, "absent.yaml does not exist"),
        (["--simulate", "it's.yaml"], 2, "letters, digits"),
        (["--simulate", "t4", "--runtime", "nvidia"], 2, "--simulate goes with neither"),
        (["--driver-root", "absent"], 2, "is no folder"),
    ],
)
def test_lab_script_refuses_before_it_touches_anything(tmp_path, arguments, code, message):
    for program in ("bash", "dirname", "mktemp", "rm"):
        (tmp_path / program).symlink_to(shutil.which(program))
    (tmp_path / "it's.yaml").touch()
    done = run(TOP / "scripts/enable-gpu-in-kind.sh", *arguments, env={"PATH": str(tmp_path)}, cwd=tmp_path)
    assert done.returncode == code and message in done.stderr


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")
def test_cuda_check_compiles_for_an_orin_and_fails_without_a_gpu(tmp_path):
    shutil.copytree(TOP / "examples/cuda-check", tmp_path, ignore=shutil.ignore_patterns("build"), dirs_exist_ok=True)
    built = run("make", "-C", tmp_path, "CUDA_ARCH=sm_87")
    assert built.returncode == 0, built.stderr
    program, hidden = tmp_path / "build/cuda-check", {"CUDA_VISIBLE_DEVICES": ""}
    assert "libcudart" not in run("ldd", program).stdout

    done = run(program, env=hidden)
    assert done.returncode == 1 and done.stdout.startswith("FAILED: no GPU")
    assert run(program, "--expect-no-gpu", env=hidden).returncode == 0
    assert run(program, "--other", env=hidden).returncode == 2


@pytest.mark.parametrize("manifest", ["gpuplug.yaml", "dra.yaml", "plugin-only/gpuplug.yaml"])
def test_an_update_never_leaves_a_node_without_a_plugin(manifest):
    objects = yaml.load_all((TOP / "manifests" / manifest).read_text(), yaml.CSafeLoader)
    (daemons,) = (found for found in objects if found and found["kind"] == "DaemonSet")
    assert daemons["spec"]["updateStrategy"]["rollingUpdate"] == {"maxSurge": 1, "maxUnavailable": 0}
