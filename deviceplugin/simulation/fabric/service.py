"""Redfish's rules: sessions, preconditions, actions and task monitors."""

import itertools
import re
import secrets
import time
from collections.abc import Mapping
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct, field

from deviceplugin.model.claims import Json
from deviceplugin.simulation.fabric.resources import BLOCKS, MONITORS, ROOT, SESSIONS, SYSTEMS, Resources
from deviceplugin.simulation.fabric.switch import Action, ConflictError, Switch, Task


class Request(Struct, frozen=True):
    method: str
    target: str
    headers: Mapping[str, str]  # with names in lower case
    body: bytes


class Reply(Struct, frozen=True):
    status: int
    body: Json | None = None
    headers: dict[str, str] = {}


class _Login(Struct, rename="pascal"):
    user_name: str
    password: str


class _Link(Struct, forbid_unknown_fields=True):
    path: str = field(name="@odata.id", default="")


class _Parameters(Struct, rename="pascal", forbid_unknown_fields=True):
    resource_block: _Link
    resource_block_e_tag: str | None = None
    computer_system_e_tag: str | None = None


class _PatchedLinks(Struct, rename="pascal", forbid_unknown_fields=True):
    resource_blocks: list[_Link | None]


class _Patch(Struct, rename="pascal", forbid_unknown_fields=True):
    links: _PatchedLinks


class Service:
    """Answers each Redfish request by reading `Resources`, or by starting a task on the switch."""

    def __init__(self, switch: Switch, username: str, password: str) -> None:
        self._switch, self._resources = switch, Resources(switch)
        self._login = _Login(username, password)
        self._numbers = itertools.count(1)
        self.sessions: dict[str, tuple[str, float]] = {}  # by token: its path, and when it was last used

    def answer(self, request: Request) -> Reply:
        try:
            with self._switch.lock:
                outcome = self._route(request)
        except msgspec.MsgspecError as error:
            return self._error(400, "MalformedJSON", str(error))
        except ConflictError as error:
            return self._error(409, "ResourceInUse", str(error))
        if isinstance(outcome, Reply):
            return outcome
        if self._switch.options.tasks:
            return self._accepted(outcome)
        outcome.ended.wait()
        return self._result(outcome)

    def _route(self, request: Request) -> Reply | Task:
        path, _, query = request.target.partition("?")
        path, method = path.rstrip("/"), request.method
        if (method, path) == ("POST", SESSIONS):
            return self._log_in(request)
        if (method, path) != ("GET", ROOT) and not self._is_logged_in(request):
            return self._error(401, "NoValidSession", "log in first")
        if path.startswith(SESSIONS) and (reply := self._session(method, path)):
            return reply
        if method == "GET":
            return self._get(path, parse_qs(query))
        match = re.fullmatch(rf"{SYSTEMS}/([^/]+)(?:/Actions/ComputerSystem\.(Add|Remove)ResourceBlock)?", path)
        if not match or match[1] not in self._resources.nodes:
            return self._error(405 if self._resources.get(path) else 404, "GeneralError", f"cannot {method} {path}")
        if method == "POST" and match[2] and self._switch.options.actions:
            return self._act("attach" if match[2] == "Add" else "detach", match[1], request)
        if method == "PATCH" and not match[2]:
            return self._patch(match[1], request)
        return self._error(405, "ActionNotSupported", f"cannot {method} {path}")

    def _log_in(self, request: Request) -> Reply:
        if msgspec.json.decode(request.body, type=_Login) != self._login:
            return self._error(401, "ResourceAtUriUnauthorized", "wrong user name or password")
        token, path = secrets.token_hex(16), f"{SESSIONS}/{next(self._numbers)}"
        self.sessions[token] = path, time.monotonic()
        return Reply(201, self._resources.session(path), {"X-Auth-Token": token, "Location": path})

    def _is_logged_in(self, request: Request) -> bool:
        token = request.headers.get("x-auth-token", "")
        path, used = self.sessions.pop(token, ("", 0))
        if path and time.monotonic() - used < self._switch.options.session_seconds:
            self.sessions[token] = path, time.monotonic()
        return token in self.sessions

    def _session(self, method: str, path: str) -> Reply | None:
        tokens = {own: token for token, (own, _) in self.sessions.items()}
        if (method, path) == ("GET", SESSIONS):
            return Reply(200, self._resources.sessions(tokens))
        if path in tokens and method == "DELETE":
            del self.sessions[tokens[path]]
            return Reply(204)
        return Reply(200, self._resources.session(path)) if path in tokens and method == "GET" else None

    def _get(self, path: str, query: dict[str, list[str]]) -> Reply:
        parent, _, name = path.rpartition("/")
        if parent == MONITORS and (task := self._switch.tasks.get(name)):
            return self._result(task) if task.ended.is_set() else self._accepted(task)
        if not re.fullmatch("[0-9]{1,9}", skip := query.get("$skip", ["0"])[0]):
            return self._error(400, "QueryParameterValueTypeError", "$skip takes a number")
        if "$expand" in query and not self._switch.options.expand:
            return self._error(501, "QueryNotSupported", "$expand is not supported")
        if (body := self._resources.get(path, int(skip), expand="$expand" in query)) is None:
            return self._error(404, "ResourceMissingAtURI", f"there is no {path}")
        etag = {"ETag": body["@odata.etag"]} if "@odata.etag" in body else {}
        return self._unavailable(path) or Reply(200, body, etag)

    def _act(self, action: Action, system: str, request: Request) -> Reply | Task:
        given = msgspec.json.decode(request.body, type=_Parameters)
        block = given.resource_block.path
        for etag, path in ((given.resource_block_e_tag, block), (given.computer_system_e_tag, f"{SYSTEMS}/{system}")):
            if etag is not None and etag != (self._resources.get(path) or {}).get("@odata.etag"):
                return self._error(428, "PreconditionFailed", f"{path} has changed")
        return self._start(action, block, system)

    def _patch(self, system: str, request: Request) -> Reply | Task:
        current = self._resources.system(system)
        if "if-match" not in request.headers:
            return self._error(428, "PreconditionRequired", "If-Match is required")
        if request.headers["if-match"] != current["@odata.etag"]:
            return self._error(412, "PreconditionFailed", f"{system} has changed")
        before = [block["@odata.id"] for block in current["Links"]["ResourceBlocks"]]
        given = msgspec.json.decode(request.body, type=_Patch).links.resource_blocks
        # `{}` keeps an element, null removes it, and so does a shorter array.
        after = {new.path or old for new, old in itertools.zip_longest(given, before, fillvalue=None) if new}
        changed = [path for path in after.symmetric_difference(before) if path]
        if len(changed) > 1:
            return self._error(400, "PropertyValueNotInList", "add or remove one block at a time")
        if not changed:
            return Reply(200, current)
        return self._start("attach" if changed[0] in after else "detach", changed[0], system)

    def _start(self, action: Action, path: str, system: str) -> Reply | Task:
        parent, _, name = path.rpartition("/")
        if parent != BLOCKS or name not in self._switch.blocks:
            return self._error(400, "ResourceMissingAtURI", f"{path} is no GPU's block")
        block, node = self._switch.blocks[name], self._resources.nodes[system]
        return self._unavailable(path) or self._switch.start(action, block, node)

    def _unavailable(self, path: str) -> Reply | None:
        gpu = path.removeprefix(f"{BLOCKS}/").partition("/")[0]
        if gpu and self._switch.folder.has("unavailable", gpu):
            return self._error(503, "ServiceTemporarilyUnavailable", f"{gpu} does not answer")
        return None

    def _accepted(self, task: Task) -> Reply:
        return Reply(202, self._resources.task(task), {"Location": f"{MONITORS}/{task.id}", **self._retry_after()})

    def _result(self, task: Task) -> Reply:
        return self._error(500, "InternalError", task.failure) if task.failure else Reply(204)

    def _retry_after(self) -> dict[str, str]:
        seconds = self._switch.options.retry_after
        return {} if seconds is None else {"Retry-After": str(seconds)}

    def _error(self, status: int, code: str, message: str) -> Reply:
        details = [{"MessageId": f"Base.1.0.{code}", "Message": message}]
        body = {"error": {"code": f"Base.1.0.{code}", "message": message, "@Message.ExtendedInfo": details}}
        return Reply(status, body, self._retry_after() if status == 503 else {})
