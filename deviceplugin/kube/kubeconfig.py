"""Where the API server is and who we are there: the pod's service account, or kubeconfigs merged as kubectl does."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec
import yaml
from lightkube import ConfigError, KubeConfig
from lightkube.config.models import Cluster, User
from msgspec import Struct

from deviceplugin.model.claims import Json

_DEFAULT = "~/.kube/config"
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_Entries = dict[tuple[str, str], Json]  # by kind and name


class Target(Struct, frozen=True, kw_only=True):
    """A cluster, and the user that we are there."""

    context: str
    namespace: str
    cluster: Cluster
    user: User
    kubeconfigs: tuple[str, ...] = ()
    proxy: str | None = None
    server_name: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()  # as headers

    @property
    def files(self) -> tuple[str, ...]:
        user = self.user
        named = self.cluster.certificate_auth, user.client_cert, user.client_key, user.token_file
        return *self.kubeconfigs, *filter(None, named)


def find_target(kubeconfig: str, context: str | None = None) -> Target:
    if context and not kubeconfig:  # Whoever names a context does not mean the cluster that this pod runs in.
        kubeconfig = _DEFAULT
    if not kubeconfig:
        try:
            account = KubeConfig.from_service_account().get()
        except ConfigError:
            kubeconfig = _DEFAULT
        else:
            assert account and account.user
            cluster, user = account.cluster, account.user
            return Target(context=account.context_name, namespace=account.namespace, cluster=cluster, user=user)
    paths = [kubeconfig] if os.path.exists(kubeconfig) else filter(None, kubeconfig.split(os.pathsep))
    return _merged(tuple(os.path.abspath(os.path.expanduser(path)) for path in paths), context)


def _merged(paths: tuple[str, ...], context: str | None) -> Target:
    """The first file that has a name or a current context wins, and missing files are skipped."""
    if not (present := [Path(path) for path in paths if os.path.exists(path)]):
        raise ValueError(f"{os.pathsep.join(paths)} is not found")
    entries: _Entries = {}
    for path in present:
        with path.open("rb") as file:
            document = msgspec.convert(yaml.safe_load(file) or {}, Json)
        context = context or document.get("current-context")
        for kind in ("context", "cluster", "user"):
            for entry in document.get(f"{kind}s") or ():
                entries.setdefault((kind, entry["name"]), _anchored(entry.get(kind) or {}, path.parent))
    if not context:
        raise ValueError("no current-context is set")
    chosen = _entry(entries, "context", context)
    cluster = _entry(entries, "cluster", chosen.get("cluster", ""))
    if not cluster.get("server"):
        raise ValueError(f"the cluster of {context} has no server")
    user = _entry(entries, "user", chosen["user"]) if chosen.get("user") else {}
    return Target(
        context=context,
        namespace=chosen.get("namespace") or "default",
        cluster=msgspec.convert(cluster, Cluster),
        user=msgspec.convert(user, User),
        kubeconfigs=paths,
        proxy=cluster.get("proxy-url"),
        server_name=cluster.get("tls-server-name"),
        impersonation=tuple(_impersonation(user)),
    )


def _impersonation(user: Json) -> Iterator[tuple[str, str]]:
    """Without these, a context that is meant to have few rights would act with all those of its credentials."""
    for key, header in (("as", "Impersonate-User"), ("as-uid", "Impersonate-Uid")):
        if user.get(key):
            yield header, user[key]
    yield from (("Impersonate-Group", group) for group in user.get("as-groups") or ())
    for key, values in (user.get("as-user-extra") or {}).items():
        yield from ((f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values)


def _entry(entries: _Entries, kind: str, name: str) -> Json:
    if (kind, name) not in entries:
        raise ValueError(f"the {kind} {name!r} is not defined")
    return entries[kind, name]


def _anchored(fields: Json, folder: Path) -> Json:
    """A relative path starts at the file that has it."""
    fields = fields | {key: str(folder / fields[key]) for key in _PATH_KEYS if fields.get(key)}
    if (program := fields.get("exec")) and os.path.dirname(program.get("command", "")):
        fields["exec"] = program | {"command": str(folder / program["command"])}
    return fields
