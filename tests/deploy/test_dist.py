"""What scripts/dist.sh makes of the one version in setup.cfg. scripts/check-dist.sh also tries the wheel and image."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

TOP = Path(__file__).resolve().parents[2]
CHART = "manifests/helm/gpuplug"

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="helm is not on PATH")


@pytest.fixture
def checkout(tmp_path):
    """A copy in which only setup.cfg was edited for the release 7.8.9."""
    for folder in ("scripts", CHART):
        shutil.copytree(TOP / folder, tmp_path / folder)
    set_version(tmp_path, "7.8.9")
    return tmp_path


def set_version(checkout, version):
    text = re.sub(r"(?m)^version = .*", f"version = {version}", (TOP / "setup.cfg").read_text())
    (checkout / "setup.cfg").write_text(text)


def run(*command, **variables):
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


def images_of(chart):
    done = run("helm", "template", "r", chart, "--namespace", "gpu", "--set", "fabric.enabled=true,fabric.configMap=f")
    assert done.returncode == 0, done.stderr
    return set(re.findall(r'(?m)^ *image: "(.*)"$', done.stdout))


@needs_helm
@pytest.mark.parametrize(
    ("variables", "image"),
    [
        ({}, "gpuplug:7.8.9"),
        ({"IMAGE_REPOSITORY": "localhost:5000/Some/Name", "RELEASE_TAG": "v7.8.9"}, "localhost:5000/some/name:7.8.9"),
    ],
)
def test_the_package_has_the_version_and_defaults_to_its_image(checkout, variables, image):
    done = run(checkout / "scripts/dist.sh", "chart", **variables)
    assert done.returncode == 0, done.stderr
    package = checkout / "dist/gpuplug-7.8.9.tgz"
    described = yaml.safe_load(run("helm", "show", "chart", package).stdout)
    assert (described["version"], described["appVersion"]) == ("7.8.9", "7.8.9")
    assert images_of(package) == {image}
    assert images_of(checkout / CHART) == {"gpuplug:local"}


def test_the_checkouts_chart_has_the_same_version():
    """A parent chart that depends on the checkout names it."""
    (version,) = re.findall(r"(?m)^version = (.*)", (TOP / "setup.cfg").read_text())
    described = yaml.safe_load((TOP / CHART / "Chart.yaml").read_text())
    assert (described["version"], described["appVersion"]) == (version, version)


@pytest.mark.parametrize(
    ("script", "version", "variables", "message"),
    [
        ("dist.sh", "7.8.9", {"RELEASE_TAG": "v7.8.8"}, "the tag is v7.8.8, but setup.cfg has the version 7.8.9"),
        ("dist.sh", "7.9.0rc1", {}, "give it the form MAJOR.MINOR.PATCH"),
        ("dist.sh", "7.8.9", {"IMAGE_REPOSITORY": "gpuplug:latest"}, "without a tag"),
        ("dist.sh", "7.8.9", {"IMAGE_REPOSITORY": "/some/name"}, "give it the form [HOST[:PORT]/]PATH"),
        ("publish-image.sh", "7.8.9", {"IMAGE_REPOSITORY": "some/name"}, "names no registry"),
        ("publish-image.sh", "7.8.9", {"IMAGE_REPOSITORY": "localhost:5000/name"}, "image-amd64.tar is missing"),
    ],
)
def test_refusals_come_before_any_work(checkout, script, version, variables, message):
    set_version(checkout, version)
    done = run(checkout / "scripts" / script, **variables)
    assert done.returncode == 1 and message in done.stderr
    assert not (checkout / "dist").exists()
