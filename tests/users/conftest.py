from tests.agent.conftest import make_rig  # noqa: F401
