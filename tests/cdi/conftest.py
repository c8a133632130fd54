import contextlib
import json

import pytest
from jsonschema import Draft7Validator
from referencing import Registry
from referencing.jsonschema import DRAFT7

from tests.cdi.rig import Rig
from tests.cdi.schema import SPEC


@pytest.fixture
def make_rig(tmp_path_factory):
    return lambda host=None: Rig(tmp_path_factory.mktemp("rig"), host)


@pytest.fixture
def check_schema(request):
    """Raises unless a spec passes our JSON schema, and CDI's own where the samples are present."""
    validators = [Draft7Validator(SPEC)]
    with contextlib.suppress(pytest.skip.Exception):
        folder = request.getfixturevalue("samples") / "schema"
        schema, definitions = (json.loads((folder / f"{name}.json").read_text()) for name in ("schema", "defs"))
        registry = Registry().with_resource("defs.json", DRAFT7.create_resource(definitions))
        validators.append(Draft7Validator(schema, registry=registry))

    def check(spec):
        for validator in validators:
            validator.validate(spec)

    return check
