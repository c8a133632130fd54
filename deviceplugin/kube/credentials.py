"""Credentials from a kubeconfig's `exec` program. lightkube's own lacks version v1, certificates and a deadline."""

import json
import os
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Generator
from pathlib import Path

import httpx2
import msgspec
from lightkube.config.models import UserExec

from deviceplugin.model.assignments import Record
from deviceplugin.parsing.text import output_text

_SECONDS = 60  # a person may have to log in


class _Credential(Record, frozen=True):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""


class _Reply(Record, frozen=True):
    status: _Credential


class ProgramAuth(httpx2.Auth):
    """Runs the program for the first request, and again when the server refuses what it gave."""

    def __init__(self, program: UserExec, tls: ssl.SSLContext) -> None:
        self._program, self._tls = program, tls
        self._headers: dict[str, str] | None = None
        self._lock = threading.Lock()

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers.update(headers := self._other_than(None))
        if (yield request).status_code == httpx2.codes.UNAUTHORIZED:
            request.headers.update(self._other_than(headers))
            yield request

    def _other_than(self, refused: dict[str, str] | None) -> dict[str, str]:
        with self._lock:
            if self._headers is None or self._headers is refused:
                self._headers = self._adopt(self._run())
            return self._headers

    def _run(self) -> _Credential:
        program = self._program
        asked = {"apiVersion": program.apiVersion, "kind": "ExecCredential", "spec": {"interactive": False}}
        env = os.environ | {v.name: v.value for v in program.env or ()} | {"KUBERNETES_EXEC_INFO": json.dumps(asked)}
        command = [program.command, *(program.args or ())]
        try:
            done = subprocess.run(
                command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS, check=False
            )
        except subprocess.TimeoutExpired:  # its text has the arguments, which may be secret
            raise ValueError(f"{program.command} gives no credentials in {_SECONDS:g} s") from None
        if done.returncode:
            raise ValueError(f"{program.command} fails: {output_text(done.stderr)[-300:]}")
        try:
            return msgspec.json.decode(done.stdout, type=_Reply).status
        except msgspec.MsgspecError as error:
            raise ValueError(f"{program.command} prints no ExecCredential: {error}") from None

    def _adopt(self, credential: _Credential) -> dict[str, str]:
        headers = {"Authorization": f"Bearer {credential.token}"} if credential.token else {}
        if credential.client_certificate_data:
            with tempfile.TemporaryDirectory() as folder:  # Windows cannot open a temporary file a second time.
                chain = Path(folder, "chain.pem")
                chain.write_text(f"{credential.client_certificate_data}\n{credential.client_key_data}\n")
                self._tls.load_cert_chain(chain)
            headers["Connection"] = "close"  # an open connection would keep the old certificate
        return headers
