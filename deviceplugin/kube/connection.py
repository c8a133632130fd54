"""The HTTP client for one cluster, which is rebuilt when a token, a certificate or the kubeconfig is replaced."""

import contextlib
import ipaddress
import socket
import threading
from urllib.parse import urlsplit
from urllib.request import getproxies_environment

import httpx2
from lightkube.config import client_adapter

from deviceplugin.host.files import identity
from deviceplugin.kube.credentials import ProgramAuth
from deviceplugin.kube.kubeconfig import Target, find_target

# A watch sends nothing, so only probes show that its server has lost power or a firewall has forgotten it.
# Systems differ in the options that they have: macOS calls the first one TCP_KEEPALIVE.
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_KEEP_ALIVE = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    *((socket.IPPROTO_TCP, getattr(socket, name), value) for name, value in _PROBES.items() if hasattr(socket, name)),
)
# A new connection costs more than the request on it. The API server closes an idle one after 90 s, and we do so first.
_LIMITS = httpx2.Limits(max_connections=100, max_keepalive_connections=20, keepalive_expiry=80)


class Connection:
    """Gives each request a client that has the current credentials."""

    def __init__(self, kubeconfig: str, impersonate: str = "", context: str = "") -> None:
        self._kubeconfig = kubeconfig
        self._headers = {"Impersonate-User": impersonate} if impersonate else {}
        self.target = find_target(kubeconfig, context)
        self._loaded_files = self._identities()
        self._http = _open(self.target, self._headers)
        self._lock = threading.Lock()

    def http(self) -> httpx2.Client:
        with self._lock:
            if (files := self._identities()) != self._loaded_files:
                # A file may be half written, or a certificate ahead of its key: the next request tries again.
                with contextlib.suppress(Exception):
                    # By the first context, so that `kubectl config use-context` does not move us to another cluster.
                    target = find_target(self._kubeconfig, self.target.context if self.target.kubeconfigs else None)
                    # The old client is left open, since a watch may be using it.
                    self._http, self.target, self._loaded_files = _open(target, self._headers), target, files
            return self._http

    def _identities(self) -> list[object]:
        return [identity(path) for path in self.target.files]


def _open(target: Target, headers: dict[str, str]) -> httpx2.Client:
    def name_server(request: httpx2.Request) -> None:
        if target.server_name:
            request.extensions["sni_hostname"] = target.server_name

    cluster, user = target.cluster, target.user
    tls = client_adapter.verify_cluster(cluster, user, lambda path: path)
    by_program = user.exec if not (user.token or user.token_file) else None
    proxy = target.proxy or proxy_for(cluster.server, getproxies_environment())
    return httpx2.Client(
        base_url=cluster.server,
        headers=headers or target.impersonation,
        auth=ProgramAuth(by_program, tls) if by_program else client_adapter.user_auth(user),
        transport=httpx2.HTTPTransport(verify=tls, proxy=proxy, socket_options=_KEEP_ALIVE, limits=_LIMITS),
        event_hooks={"request": [name_server]},
        trust_env=False,
    )


def proxy_for(server: str, proxies: dict[str, str]) -> str | None:
    """By Go's rules, for which a cluster's NO_PROXY is written: it can hold ranges, and loopback is always direct."""
    url = urlsplit(server)
    exempt = ("localhost", "127.0.0.0/8", "::1", *proxies.get("no", "").lower().split(","))
    port = url.port or (443 if url.scheme == "https" else 80)
    if not (proxy := proxies.get(url.scheme)) or any(_covers(e.strip(), url.hostname or "", port) for e in exempt):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, host: str, port: int) -> bool:
    for name in (entry, entry.removesuffix(f":{port}").strip("[]")):
        with contextlib.suppress(ValueError):
            return ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False)
    return name in ("*", host) or (bool(name) and host.endswith(f".{name.lstrip('*.')}"))
