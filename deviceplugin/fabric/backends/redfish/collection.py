"""The members of one Redfish collection, all at once or by Id."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar
from urllib.parse import quote, unquote, urlsplit

import msgspec

from deviceplugin.fabric.backends.redfish.schema import Link, Resource
from deviceplugin.fabric.backends.redfish.session import LoginError, MissingError, Session
from deviceplugin.fabric.backends.redfish.transport import Deadline
from deviceplugin.fabric.types import FabricError

R = TypeVar("R", bound=Resource)
T = TypeVar("T")
U = TypeVar("U")
_READERS = 4  # management controllers bear few connections


def canonical(link: str) -> str:
    """The same for every spelling of a link."""
    with contextlib.suppress(ValueError):
        link = urlsplit(link).path
    return unquote(link).rstrip("/")


def read_each(read: Callable[[T], U], items: Iterable[T]) -> list[U | FabricError]:
    """Reads several items at a time. One that fails gives its error, and only a failed login fails them all."""

    def attempt(item: T) -> U | FabricError:
        try:
            return read(item)
        except LoginError:
            raise
        except FabricError as error:
            return error

    with ThreadPoolExecutor(_READERS, "redfish") as readers:
        return list(readers.map(attempt, items))


class Collection(Generic[R]):
    """Reads members, and remembers the path of each Id."""

    def __init__(self, session: Session, kind: type[R], locate: Callable[[Deadline], str]) -> None:
        self._session, self._kind, self._locate = session, kind, locate
        self._paths: dict[str, str] = {}  # by Id

    def all(self, deadline: Deadline) -> dict[str, R | FabricError]:
        """The members by canonical path. A member that cannot be read is represented by its error."""
        expands = self._session.root(deadline).protocol_features_supported.expand_query.no_links
        try:
            members = self._members(deadline, "?$expand=." if expands else "")
        except FabricError:
            if not expands:
                raise
            members = self._members(deadline, "")  # one bad member can spoil a whole expanded page
        bare = [path for path, member in members.items() if member is None]
        replies = read_each(lambda path: self._session.read(path, self._kind, deadline, wait_if_busy=False), bare)
        fetched = dict(zip(bare, replies, strict=True))
        found = {path: member or fetched[path] for path, member in members.items()}
        self._paths |= {member.id: path for path, member in found.items() if isinstance(member, Resource)}
        return {canonical(path): member for path, member in found.items()}

    def _members(self, deadline: Deadline, query: str) -> dict[str, R | None]:
        members: dict[str, R | None] = {}
        for raw in self._session.members(self._locate(deadline) + query, deadline):
            with contextlib.suppress(msgspec.MsgspecError, ValueError):
                path = msgspec.json.decode(raw, type=Link).path
                members[path] = None  # to be read by itself, unless the page has it in full
                if query:
                    members[path] = msgspec.json.decode(raw, type=self._kind)
        return members

    def get(self, identity: str, deadline: Deadline) -> R | None:
        """None only if it is certain that there is no such member."""
        # Its last path, or the one that nearly every service uses, saves reading the whole collection.
        path = self._paths.get(identity) or f"{self._locate(deadline).rstrip('/')}/{quote(identity, safe='')}"
        with contextlib.suppress(MissingError):
            if (member := self._session.read(path, self._kind, deadline)).id == identity:
                return member
        members = self.all(deadline).values()
        if any(isinstance(one, Resource) and one.id == identity for one in members):
            return self._session.read(self._paths[identity], self._kind, deadline)
        raise_if_unread(members)
        return None


def raise_if_unread(members: Iterable[object]) -> None:
    for member in members:
        if isinstance(member, FabricError) and not isinstance(member, MissingError):
            raise member
