"""A pytest plugin that keeps the tests whose name, parameters or source mention a Jetson or its CSV lists."""

import inspect
import re

_JETSON = re.compile(r"(?<![a-z])(jetson|tegra|orin|thor(?!ough)|l4t|csv)", re.IGNORECASE)
# These need programs or files of the checkout that the arm64 root lacks, and their Jetsons are only text.
_ELSEWHERE = {"deploy", "release"}


def pytest_ignore_collect(collection_path):
    """An emulated CPU would take minutes to import all the other modules."""
    if collection_path.name in _ELSEWHERE:
        return True
    if collection_path.match("test_*.py") and not _JETSON.search(collection_path.read_text()):
        return True
    return None


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _JETSON.search(item.nodeid + inspect.getsource(item.function))]
