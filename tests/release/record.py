"""Writes `recorded/` from the commit that `trees.RELEASE` names: `python -m tests.release.record`."""

import json
import re
import tempfile
from pathlib import Path

from tests.release import declared
from tests.release.trees import RECORDED, extract_release, on_release


def settings_table(release):
    """Each setting's names and allowed words, from the reference in the release's docs."""
    (page,) = (release.root / "docs").rglob("settings.md")
    for names, allowed in re.findall(r"^\| (`--.*?`) \|.*?\| (.*?) \|", page.read_text(), re.MULTILINE):
        words = allowed.removeprefix("a list of: ").removesuffix(", each with =true or =false").split(", ")
        is_choice = not any(" " in word for word in words)
        yield {"names": re.findall("`(.*?)`", names), "words": words if is_choice else []}


def write(name, facts):
    (RECORDED / f"{name}.txt").write_text("".join(f"{fact}\n" for fact in sorted(facts)))


def main():
    with tempfile.TemporaryDirectory() as folder:
        release = extract_release(Path(folder))
        rows = ",\n".join(map(json.dumps, settings_table(release)))
        (RECORDED / "settings.json").write_text(f"[\n{rows}\n]\n")
        write("commands", declared.commands(release))
        write("settings", declared.settings(release))
        write("names", declared.names(release))
        write("chart", declared.chart_values(release))
        write("node", on_release(release, "tour.py", release))
        write("helper", on_release(release, "helper.py", release))


if __name__ == "__main__":
    main()
