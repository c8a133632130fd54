"""Takes secrets out of what leaves the node.

gpuplug never prints a secret on purpose. But a message about a broken file quotes the place where it broke, which can
be inside a hold's variable or a kubeconfig's token, and an address can have a token in its path or query.
"""

import re
from collections.abc import Callable
from typing import Any

HIDDEN = "[hidden]"

# Each keeps its first group, and hides the rest of its match. A quotation may have been cut, and so have no end.
_RULES = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"""(assignments(?:\.d/[^\n]{0,255}?)?\.ya?ml:.*? )(?:\\?['"]|\*).*""",
        r"""(\benv )\\?['"].*(?= is no variable name)""",
        r"(\benv )\w+(?= has a name of more than)",
        r"""(no way to the API server \(.*? )\\?['"].*""",
        r"(the API server cannot be reached: [^\n]*? fails: ).*",  # the output of a kubeconfig's program
        r"(events-url \(from [^\n]*?\) is ).*",
        r"(events-url or events-ca-file cannot be used: ).*",
        r"(\b(?:https?|socks5h?)://)[^/\s]*(?=@)",
        r"(\bhttps?://[^/?#\s]*[/?#])\S+",
        r"(\bBearer ).*",
        r"()\beyJ[\w-]{8,}\.[\w.-]+",  # a JSON Web Token
        r"(-----BEGIN [A-Z ]*PRIVATE KEY-----).*",
    )
]


def redacted(message: str) -> str:
    """One message, without what it quotes from a file or an address that can hold a secret."""
    for rule in _RULES:
        message = rule.sub(rf"\1{HIDDEN}", message)
    return message


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value, with `change` applied to every text in it, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {change(key): map_text(item, change) for key, item in value.items()}
    return [map_text(item, change) for item in value] if isinstance(value, list) else value
