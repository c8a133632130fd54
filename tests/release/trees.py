"""The two source trees that are compared, and what was recorded from the older one.

No test here imports gpuplug or another folder of tests, so that none changes when modules move. Each tree runs in
child processes only. What a tree offers is a set of one-line facts, and today's must include the release's.
"""

import os
import subprocess
import sys
from pathlib import Path

RELEASE = "cdf15c0"
HERE = Path(__file__).resolve().parent
RECORDED = HERE / "recorded"
CHECKOUT = HERE.parents[1]


class Tree:
    def __init__(self, root):
        self.root = root
        self.env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(root)}
        if "LD_LIBRARY_PATH" in os.environ:  # some builds of Python need it to start
            self.env["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]

    def python(self, *arguments, env=None, **options):
        command = [sys.executable, *map(str, arguments)]
        env = self.env | (env or {})
        return subprocess.run(
            command, env=env, cwd=self.root, capture_output=True, text=True, timeout=300, check=False, **options
        )

    def script(self, name, *arguments, **options):
        """The lines that a script of this folder prints when `deviceplugin` is this tree's."""
        done = self.python(HERE / name, *arguments, **options)
        assert done.returncode == 0, done.stderr
        return set(done.stdout.splitlines())


TODAY = Tree(CHECKOUT)


def has_release():
    try:
        found = subprocess.run(["git", "-C", CHECKOUT, "cat-file", "-e", RELEASE], capture_output=True, check=False)
    except FileNotFoundError:
        return False
    return found.returncode == 0


def extract_release(folder):
    archive = subprocess.run(["git", "-C", CHECKOUT, "archive", RELEASE], capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return Tree(folder)


def on_release(release, name, tree, *arguments):
    """The lines of a script that drives the commands of `tree` with the release's simulation."""
    return release.script(f"on_release/{name}", tree.root, *arguments)


def recorded(name):
    facts = set((RECORDED / f"{name}.txt").read_text().splitlines())
    assert facts
    return facts


def assert_kept(name, today, changed=()):
    """Every fact of the release still holds, but for those that were `changed` on purpose."""
    lost = sorted(recorded(name) - set(today) - set(changed))
    assert not lost, f"these held in {RELEASE}, and no longer do:\n" + "\n".join(lost)
