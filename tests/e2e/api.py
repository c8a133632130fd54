"""A cluster's API behind `kubectl proxy`. Starting kubectl for each poll would take a core from the cluster."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlencode

_TIMEOUT = 120  # seconds


def request(proxy, method, path, body=None, **query):
    """The answer's JSON, or None if there is no such object. `proxy` is the path of the proxy's socket."""
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(_TIMEOUT)
        connection.sock.connect(str(proxy))
        target = f"{path}?{urlencode(query)}" if query else path
        connection.request(method, target, body and json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    if response.status == http.HTTPStatus.NOT_FOUND and method != "POST":
        return None
    assert response.status < http.HTTPStatus.MULTIPLE_CHOICES, f"{method} {target}: {response.status} {answer}"
    return json.loads(answer)
