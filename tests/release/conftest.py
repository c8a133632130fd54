import pytest

from tests.release.trees import RELEASE, extract_release, has_release


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    if not has_release():
        pytest.skip(f"this checkout lacks the commit {RELEASE}, as a shallow clone does")
    return extract_release(tmp_path_factory.mktemp("release"))
