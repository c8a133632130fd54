import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from deviceplugin.errors import BadInputError
from deviceplugin.fabric.backends.command import Command
from deviceplugin.fabric.types import FabricError, FabricGpu, FabricRefusedError
from deviceplugin.simulation.kubelet import wait_for

PAGE = (Path(__file__).parents[3] / "docs/reference/fabric-backends.md").read_text()


def example(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def script(text, *arguments, **limits):
    return Command(("sh", "-c", text, "ctl", *map(str, arguments)), **limits)


def printing(text):
    return script('printf %s "$1"', text)


def has_ended(pid_file):
    try:
        return Path(f"/proc/{pid_file.read_text().strip()}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_documented_listing():
    assert printing("\ufeff" + example("json")).list() == (
        FabricGpu(
            id="slot1",
            uuid="GPU-0fd630f1-f29d-4da9-953f-48f1a09f76b5",
            model="NVIDIA L40S",
            memory=46068 << 20,
            zones=("rack7",),
        ),
        FabricGpu(id="slot2", uuid=None, state="attached", node="worker-1"),
    )


def test_documented_script(tmp_path):
    """The page's script keeps the contract, and an id reaches it as the text that it is."""
    calls, gpu = tmp_path / "calls", "-rf $(x) 'y'"
    vendor = f"""fabctl() {{ if [ $1 = holder ]; then echo "$HOLDER"; else echo "$1|$4" >> {calls}; fi; }}\n"""
    free, taken = (script(f"HOLDER={holder}; {vendor}{example('sh')}") for holder in ("", "a"))
    free.attach(gpu, "a")
    taken.attach(gpu, "a")
    with pytest.raises(FabricRefusedError, match="is attached to a"):
        taken.attach(gpu, "b")
    taken.detach(gpu, "b")
    taken.detach(gpu, "a")
    assert calls.read_text().splitlines() == [f"connect|{gpu}", f"disconnect|{gpu}"]


@pytest.mark.parametrize(
    ("gpus", "message"),
    [
        ("oops", "malformed"),
        ('{"id": "a"}', "missing required field `state`"),
        ('{"id": "a", "state": "free", "memory": 1}', "unknown field `memory`"),
        ('{"id": "a", "state": "attached"}', "has a `node`"),
        ('{"id": "a", "state": "free", "node": "n"}', "a free one has none"),
        ('{"id": "a", "state": "free", "uuid": "N/A"}', "no GPU's UUID"),
        ('{"id": "a", "state": "free"}, {"id": "a", "state": "busy"}', "appears 2 times"),
    ],
)
def test_bad_listing(gpus, message):
    with pytest.raises(FabricError, match=message):
        printing(f'{{"version": 1, "gpus": [{gpus}]}}').list()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yes | head -c 200000 >&2; echo later >&2; exit 1", "^`sh attach g n` exited 1: [y ]{1,300}later$"),
        ("kill -9 $$", "died of signal 9"),
        ("cat /dev/zero", "more than 16 MiB"),
    ],
)
def test_try_again(text, message):
    with pytest.raises(FabricError, match=message) as caught:
        script(text, "--password=hunter2").attach("g", "n")
    assert type(caught.value) is FabricError


@pytest.mark.parametrize("end", ["exit", "close"])
def test_no_child_is_left(tmp_path, end):
    """Not even one that ignores SIGTERM and keeps the output open."""
    pid = tmp_path / "pid"
    command = script(f"trap '' TERM; sleep 60 & trap - TERM; echo $! > $1; {'wait' if end == 'close' else ''}", pid)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(command.attach, "g", "n")
        wait_for(lambda: pid.exists() and pid.read_text(), "the child")
        if end == "close":
            command.close()
        assert ("stopping" in str(call.exception())) == (end == "close")
    wait_for(lambda: has_ended(pid), "the child's end")


def test_time_limit():
    with pytest.raises(FabricError, match=r"was ended after 0\.05 s"):
        script("sleep 60", move_seconds=0.05).detach("g", "n")


@pytest.mark.parametrize("argv", [(), ("sh -c true",), (__file__,)])
def test_no_program(argv):
    with pytest.raises(BadInputError, match="list of words"):
        Command(argv)
