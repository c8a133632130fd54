"""The rights that the doctor asks for are those that the manifest gives."""

import itertools
import types
from pathlib import Path

import yaml

from deviceplugin.doctor.objects import check_object_rights

MANIFEST = Path(__file__).parents[2] / "manifests/gpuplug.yaml"


def test_the_doctor_misses_each_right_of_the_objects_and_no_other():
    documents = yaml.load_all(MANIFEST.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    role = next(one for one in documents if (one["kind"], one["metadata"]["name"]) == ("ClusterRole", "gpuplug"))
    shipped = set()
    for rule in role["rules"]:
        for verb, group, name in itertools.product(rule["verbs"], rule["apiGroups"], rule["resources"]):
            resource, slash, subresource = name.partition("/")
            shipped.add((verb, f"{resource}.{group}".rstrip(".") + slash + subresource))

    def warns(rights):
        api = types.SimpleNamespace(is_allowed=lambda *right, **_: right in rights)
        return bool(list(check_object_rights(api, "it", evicts=True)))

    assert not warns(shipped)
    assert {right for right in shipped if "gpuplug.dev" in right[1] and not warns(shipped - {right})} == set()
