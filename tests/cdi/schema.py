"""A JSON schema for the part of CDI that gpuplug writes. It is stricter than CDI's own: unknown keys fail."""

TEXT = {"type": "string", "minLength": 1}
PATH = {"type": "string", "pattern": "^/"}
NUMBER = {"type": "integer", "minimum": 0, "maximum": 2**32 - 1}


def array_of(items):
    return {"type": "array", "items": items}


def object_of(required, **optional):
    properties = required | optional
    return {"type": "object", "properties": properties, "required": [*required], "additionalProperties": False}


ENV = array_of({"type": "string", "pattern": "^[^=]+="})
ANNOTATIONS = {"type": "object", "additionalProperties": {"type": "string"}}
NODE = object_of(
    {"path": PATH}, hostPath=PATH, type={"enum": [*"bcup"]}, major=NUMBER, minor=NUMBER, fileMode=NUMBER, gid=NUMBER
)
EDITS = object_of(
    {},
    env=ENV,
    deviceNodes=array_of(NODE),
    mounts=array_of(object_of({"hostPath": PATH, "containerPath": PATH}, options=array_of(TEXT))),
    hooks=array_of(object_of({"hookName": TEXT, "path": PATH}, args=array_of(TEXT), env=ENV)),
    additionalGids=array_of(NUMBER),
)
DEVICE = object_of({"name": TEXT, "containerEdits": EDITS}, annotations=ANNOTATIONS)
SPEC = object_of(
    {"cdiVersion": {"type": "string", "pattern": r"^\d+\.\d+\.\d+$"}, "kind": TEXT, "devices": array_of(DEVICE)},
    containerEdits=EDITS,
    annotations=ANNOTATIONS,
)
