"""The manual's links and anchors resolve, and every page can be reached from the README."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

REPOSITORY = Path(__file__).resolve().parents[2]
MARKDOWN = MarkdownIt("commonmark").enable("table")
NAMING_FOLDERS = ("benchmarks", "csvdiscovery", "deviceplugin", "examples", "manifests", "scripts", "systemd")


def pages(root):
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def tokens(page):
    return MARKDOWN.parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    parsed = tokens(page)
    counts = Counter()
    for position, token in enumerate(parsed):
        if token.type == "heading_open":
            title = "".join(part.content for part in parsed[position + 1].children if part.type != "html_inline")
            counts[re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")] += 1
    return {f"{slug}-{repeat}" if repeat else slug for slug, count in counts.items() for repeat in range(count)}


def links(page):
    """The file and the anchor of each relative link and image."""
    for token in tokens(page):
        for part in token.children or ():
            if part.type in ("link_open", "image"):
                url = urlsplit(part.attrs["src" if part.type == "image" else "href"])
                if not url.scheme and not url.netloc:
                    target = (page.parent / unquote(url.path)).resolve() if url.path else page
                    yield target, unquote(url.fragment)


def resolves(target, anchor):
    if anchor:
        return target.is_file() and anchor in anchors(target)
    return target.exists()


def broken_links(root):
    return [
        f"{page.relative_to(root)}: {target.name}#{anchor}"
        for page in pages(root)
        for target, anchor in links(page)
        if not resolves(target, anchor)
    ]


def unreachable_pages(root):
    unreached = set(pages(root)[1:])
    pending = [root / "README.md"]
    while pending:
        found = unreached & {target for target, _ in links(pending.pop())}
        unreached -= found
        pending += found
    return sorted(str(page.relative_to(root)) for page in unreached)


def missing_named_pages(root):
    """The pages that comments and messages name, and that do not exist."""
    files = [path for folder in NAMING_FOLDERS for path in (root / folder).rglob("*")] + list(root.iterdir())
    return [
        f"{path.relative_to(root)}: {name}#{anchor}"
        for path in files
        if path.is_file() and path.suffix not in (".md", ".pyc")
        for name, anchor in re.findall(r"\b(docs/[\w/-]+\.md)(?:#([\w-]+))?", path.read_text("utf-8", "replace"))
        if not resolves(root / name, anchor)
    ]


@pytest.mark.parametrize("check", [broken_links, unreachable_pages, missing_named_pages])
def test_the_manual(check):
    assert check(REPOSITORY) == []


def test_the_checks_can_fail(tmp_path):
    """Faults are found also in tables, while code blocks hold neither links nor headings."""
    files = {
        "README.md": "[a](docs/a.md#the-rule-for-free) [b](docs/a.md#twice-1) [web](https://example.com/x.md)\n\n"
        "| Page |\n|---|\n| [gone](docs/gone.md) |\n\n`[code](docs/code.md)`\n",
        "docs/a.md": '# The `rule` for "free"\n## Twice\n## Twice\n```sh\n# comment\n```\n[here](#comment)\n',
        "docs/island.md": "[a](a.md) [self](island.md)\n",
        "scripts/run.sh": "# See docs/a.md and docs/old.md.\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert broken_links(tmp_path) == ["README.md: gone.md#", "docs/a.md: a.md#comment"]
    assert unreachable_pages(tmp_path) == ["docs/island.md"]
    assert missing_named_pages(tmp_path) == ["scripts/run.sh: docs/old.md#"]
