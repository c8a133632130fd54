"""The kinds of value that a setting can have. Each parser raises ValueError for what it does not allow."""

import math
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from deviceplugin.model.inventory import PCI_ADDRESS, TEGRA, pci_address
from deviceplugin.parsing.documents import YAML_BOOLEANS, match_key
from deviceplugin.parsing.quantities import parse_size, whole_number

_DNS_NAME = r"[a-z0-9]([a-z0-9.-]*[a-z0-9])?"
_MAX_COUNT = 1000


class Kind(Struct, frozen=True):
    """A type of value: how its text is parsed, and how help and errors describe it."""

    allowed: str
    parse: Callable[[str], Any]
    metavar: str
    many: bool = False  # a list, of which `parse` takes one item
    may_be_empty: bool = True
    words: tuple[str, ...] = ()  # for a shell to complete


def _boolean(text: str) -> bool:
    if text.lower() not in YAML_BOOLEANS:
        raise ValueError(text)
    return YAML_BOOLEANS[text.lower()]


def _path(text: str) -> str:
    if re.search(r"[\x00-\x1f]", text):
        raise ValueError(text)
    return text


def _seconds(text: str) -> float:
    seconds = float(text.removesuffix("s"))
    if not (math.isfinite(seconds) and 0 < seconds <= 86400):
        raise ValueError(text)
    return seconds


def _seconds_or_zero(text: str) -> float:
    return 0 if float(text.removesuffix("s")) == 0 else _seconds(text)


def _count(text: str) -> int:
    if not 0 < (count := whole_number(text) or 0) <= _MAX_COUNT:
        raise ValueError(text)
    return count


def _device(text: str) -> str:
    if PCI_ADDRESS.fullmatch(text):
        return pci_address(text)
    if re.fullmatch(r"[0-9]{1,4}", text):
        return str(int(text))
    if re.fullmatch(rf"gpu-[0-9a-f]{{8}}(-[0-9a-f]{{4}}){{3}}-[0-9a-f]{{12}}|{TEGRA}", text.lower()):
        return text.lower().replace("gpu-", "GPU-")
    raise ValueError(text)


def matching(pattern: str, allowed: str, metavar: str) -> Kind:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(text)
        return text

    return Kind(allowed, parse, metavar)


def one_of(*words: str) -> Kind:
    def parse(text: str) -> str:
        if (word := match_key(text, words)) is None:
            raise ValueError(text)
        return word

    return Kind(", ".join(words), parse, "WORD", words=words)


def list_of(kind: Kind, *, may_be_empty: bool = True) -> Kind:
    return replace(kind, allowed=f"a list of: {kind.allowed}", metavar="LIST", many=True, may_be_empty=may_be_empty)


SIZE = Kind("bytes, or a size like 2Gi", parse_size, "SIZE")
COUNT = Kind(f"a whole number from 1 to {_MAX_COUNT}", _count, "N")
BOOLEAN = Kind("true, false", _boolean, "BOOL", words=("true", "false"))
PATH = Kind("a path", _path, "PATH", may_be_empty=False)
OPTIONAL_PATH = Kind("a path, or nothing", _path, "PATH")
HOST_PATH = matching(r"(/[^\x00-\x1f]*)?", "an absolute path on the host", "PATH")
SECONDS = Kind("seconds, above 0 and up to 86400", _seconds, "SECONDS")
SECONDS_OR_ZERO = Kind("seconds, from 0 to 86400", _seconds_or_zero, "SECONDS")
DEVICE = Kind("a GPU's whole UUID, index or PCI address", _device, "GPU")
NAME = matching(f"({_DNS_NAME})?", "a Kubernetes name", "NAME")
NAMESPACE = matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "a namespace's name", "NAME")
ANNOTATION_PREFIX = matching(f"({_DNS_NAME}/)?", "a DNS name and a slash", "PREFIX")
_PORT = r"([1-9]\d{0,3}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
ADDRESS = matching(rf"(([\w.-]*|\[[0-9a-fA-F:]+\]):{_PORT})?", "HOST:PORT, or :PORT for every address", "ADDRESS")
HOST_FOLDER = matching(r"/[^\x00-\x1f]*", "an absolute path on the host", "PATH")
LABEL_KEY = matching(rf"({_DNS_NAME}/)?[\w.-]{{1,63}}", "a label's key", "LABEL")
# As in NVIDIA's plugin, other words are ignored.
CHECKS = Kind("a list of: Xid numbers, all", lambda text: text.lower().lstrip("0") or "0", "LIST", many=True)
URL = matching(r"(https?://(?![^/]*@)[!-~]+)?", "an http:// or https:// address without a user name", "URL")
FILE_NAME = matching(r"[^/\x00-\x1f]*", "a file's name, which is a key of the ConfigMap", "KEY")
