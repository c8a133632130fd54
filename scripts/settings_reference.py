"""Rewrites the tables of docs/reference/settings.md from the table of settings. With --check, only compares."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from deviceplugin.settings.resolve import as_text
from deviceplugin.settings.table import DEFAULTS, SETTINGS, Group

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/settings.md"
MARK = "<!-- Generated from here on by scripts/settings_reference.py. -->\n"
TITLES = {
    "driver": "Driver and discovery",
    "cdi": "CDI specs",
    "plugin": "Device plugin",
    "devices": "Device plugin and DRA",
    "cluster": "API server",
    "dra": "DRA",
    "mig": "MIG layouts",
    "mps": "MPS",
    "fabric": "Fabric controller",
    "records": "Fabric controller and `status`",
    "files": "gpuplug's own files",
}


def row(name: str) -> str:
    setting = SETTINGS[name]
    names = [n for n in (*setting.flags, *setting.variables, setting.key) if n]
    default = as_text(DEFAULTS[name])
    spellings = "<br>".join(f"`{n}`" for n in names)
    cells = (spellings, f"`{default}`" if default else "", setting.kind.allowed, setting.help)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def tables() -> str:
    text = ""
    for group in get_args(Group):
        if rows := [row(name) for name, setting in SETTINGS.items() if setting.group == group]:
            text += f"\n### {TITLES.get(group, group.capitalize())}\n\n"
            text += "| Flag, variable, file key | Default | Allowed | Meaning |\n|---|---|---|---|\n" + "".join(rows)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    page = PAGE.read_text(encoding="utf-8")
    wanted = page.partition(MARK)[0] + MARK + tables()
    if not check:
        PAGE.write_text(wanted, encoding="utf-8")
    elif page != wanted:
        sys.exit("docs/reference/settings.md is out of date; run: python scripts/settings_reference.py")


if __name__ == "__main__":
    main()
