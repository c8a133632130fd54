"""Reads the fabric file, which names the back end and the pools."""

import re
from typing import Any

from deviceplugin.dra.policy.attributes import VERSIONS
from deviceplugin.errors import BadInputError, describe
from deviceplugin.fabric.types import FabricConfig, Pool, RedfishConfig
from deviceplugin.parsing.documents import MAX_BYTES, fields_of, parse_document, text_of, word_of
from deviceplugin.parsing.files import read_file
from deviceplugin.settings import kinds

DEFAULT_CREDENTIALS = "/etc/gpuplug-credentials"
_MAX_POOLS = 1000
_ATTRIBUTES = ("productName", "brand", "architecture", "addressingMode", *VERSIONS)
_POOL_NAME = kinds.matching(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 small letters, digits and inner -", "")
_LABEL_VALUE = kinds.matching(r"([A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?)?", "a label's value", "")


def read_config(path: str) -> FabricConfig:
    try:
        return parse_config(read_file(path, MAX_BYTES), path)
    except OSError as error:
        raise BadInputError(f"cannot read {describe(error)}", "write it, or set --fabric-file") from None


def parse_config(data: bytes, path: str) -> FabricConfig:
    top = fields_of(parse_document(data, path), ("version", "redfish", "command", "uuids", "pools"), path)
    word_of(top, "version", ("v1",), path)
    if bool(top.get("redfish")) == bool(top.get("command")):
        raise BadInputError(f"{path} needs one back end: either redfish or command")
    listed = top.get("pools")
    if not (isinstance(listed, list) and 0 < len(listed) <= _MAX_POOLS):
        allowed = f"a list of 1 to {_MAX_POOLS} pools, each with a name and a nodeSelector"
        raise BadInputError(f"{path}: pools must be {allowed}")
    pools: dict[str, Pool] = {}
    for number, entry in enumerate(listed):
        pool = _pool(entry, f"{path}: pools[{number}]")
        if pools.setdefault(pool.name, pool) is not pool:
            raise BadInputError(f"{path}: the pool {pool.name} is there twice", "rename one")
    uuids = {key: _uuid(text, f"{path}: uuids") for key, text in _texts(top, "uuids", path).items()}
    backend = _redfish(top["redfish"], f"{path}: redfish") if top.get("redfish") else _command(top["command"], path)
    return FabricConfig(backend, tuple(pools.values()), uuids)


def _checked(kind: kinds.Kind, text: str, where: str) -> Any:
    try:
        return kind.parse(text)
    except ValueError:
        raise BadInputError(f"{where} is {text!r:.80}", f"allowed: {kind.allowed}") from None


def _texts(fields: dict[str, Any], key: str, where: str) -> dict[str, str]:
    found = fields.get(key) or {}
    if not isinstance(found, dict):
        raise BadInputError(f"{where}: {key} must be a mapping of `name: value`")
    return {name.strip(): text_of(found, name, f"{where}: {key}") for name in found}


def _uuid(text: str, where: str) -> str:
    if not re.fullmatch(r"(gpu-)?[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", text.lower()):
        raise BadInputError(f"{where} has {text!r:.80}", "allowed: a UUID as `nvidia-smi -L` prints it")
    return "GPU-" + text.lower().removeprefix("gpu-")


def _command(words: Any, path: str) -> tuple[str, ...]:
    if not (isinstance(words, list) and all(isinstance(word, str) and "\0" not in word for word in words)):
        raise BadInputError(f"{path}: command must be a list of the program and its arguments; no shell reads it")
    return tuple(words)


def _redfish(entry: Any, where: str) -> RedfishConfig:
    fields = fields_of(entry, ("url", "credentials", "caFile", "insecure", "client", "systems"), where)
    url = text_of(fields, "url", where)
    if not re.fullmatch(r"https?://[^/@\s]+(/[^@\s]*)?", url):  # not quoted, since it may hold a password
        raise BadInputError(f"{where}: url must be an https:// address without a user name")
    credentials = text_of(fields, "credentials", where) or DEFAULT_CREDENTIALS
    return RedfishConfig(
        url=url,
        credentials=_checked(kinds.PATH, credentials, f"{where}: credentials"),
        ca_file=_checked(kinds.OPTIONAL_PATH, text_of(fields, "caFile", where), f"{where}: caFile"),
        insecure=_checked(kinds.BOOLEAN, text_of(fields, "insecure", where), f"{where}: insecure"),
        client=text_of(fields, "client", where),
        systems=_texts(fields, "systems", where),
    )


def _pool(entry: Any, where: str) -> Pool:
    fields = fields_of(entry, ("name", "nodeSelector", "zone", "model", "attributes", "memory"), where)
    labels = {}
    for key, value in _texts(fields, "nodeSelector", where).items():
        label = _checked(kinds.LABEL_KEY, key, f"{where}: a key of nodeSelector")
        labels[label] = _checked(_LABEL_VALUE, value, f"{where}: nodeSelector's {key}")
    if not labels:
        raise BadInputError(f"{where} has no nodeSelector", "give it the labels of the nodes that the fabric reaches")
    attributes = fields_of(_texts(fields, "attributes", where), _ATTRIBUTES, f"{where}: attributes")
    memory = text_of(fields, "memory", where)
    return Pool(
        name=_checked(_POOL_NAME, text_of(fields, "name", where), f"{where}: name"),
        node_selector=labels,
        zone=text_of(fields, "zone", where),
        model=text_of(fields, "model", where),
        attributes=attributes,
        memory=_checked(kinds.SIZE, memory, f"{where}: memory") if memory else None,
    )
