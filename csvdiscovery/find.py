"""Finding the files and device nodes that the lists name."""

from typing import NamedTuple

from csvdiscovery.lists import MAX_BYTES, Entry, Problem, parse
from csvdiscovery.root import Root

DEFAULT_FOLDER = "/etc/nvidia-container-runtime/host-files-for-container.d"
_MAX_LISTS = 100
_BASE_LISTS = ("devices.csv", "drivers.csv", "l4t.csv")


class Found(NamedTuple):
    """Something that a list names, and that exists."""

    kind: str
    path: str  # as listed, with wildcards filled in
    real_path: str


class Discovery(NamedTuple):
    """The lists that were read, and what came of their entries."""

    files: tuple[str, ...]
    found: tuple[Found, ...]
    missing: tuple[Entry, ...]
    problems: tuple[Problem, ...]


def list_files(root: Root, folder: str = DEFAULT_FOLDER) -> list[str]:
    """The driver's lists. Others (cuDNN, TensorRT) would shadow an image's own, so they count only alone."""
    names = [name for name in root.names(folder) if name.lower().endswith(".csv")]
    base = [name for name in names if name.lower() in _BASE_LISTS]
    return [f"{folder}/{name}" for name in base or names]


def discover(root: Root, folder: str = DEFAULT_FOLDER, dev_root: Root | None = None) -> Discovery:
    """Reads the lists in `folder` under `root`. Paths in `/dev` are sought under `dev_root`, if given."""
    files = list_files(root, folder)
    if len(files) > _MAX_LISTS:
        why = f"has more than {_MAX_LISTS} lists, so none is read; check that it is the right folder"
        return Discovery(tuple(files), (), (), (Problem(folder, 0, why),))
    entries: set[Entry] = set()
    problems: list[Problem] = []
    for file in files:
        data = root.read(file, MAX_BYTES + 1)
        if data is None:
            problems.append(Problem(file, 0, "cannot be read; check its type and permissions"))
            continue
        listed, bad = parse(data, file)
        if not data.strip():
            bad.append(Problem(file, 0, "is empty; restore it from JetPack, or remove it"))
        entries.update(listed)
        problems.extend(bad)
    found: set[Found] = set()
    missing = []
    for entry in sorted(entries):
        matches = _matches(dev_root if dev_root and entry.pattern.startswith("/dev/") else root, entry)
        found.update(matches)
        if not matches:
            missing.append(entry)
    return Discovery(tuple(files), tuple(sorted(found)), tuple(missing), tuple(problems))


def _matches(root: Root, entry: Entry) -> list[Found]:
    def fits(path: str) -> bool:
        if entry.kind == "dev":
            return root.is_node(path)
        return root.is_folder(path) or (entry.kind != "dir" and root.is_file(path))

    resolved = ((path, root.resolve(path)) for path in root.glob(entry.pattern) if fits(path))
    return [Found(entry.kind, path, real) for path, real in resolved if real and real != "/"]
