import configparser

from tests.release import declared
from tests.release.trees import CHECKOUT, TODAY, assert_kept

# Unset, these two are now looked for, in places that include the release's defaults.
LOOKED_FOR = [
    "setting --driver-root defaults to /",
    "setting --nvidia-driver-root defaults to /",
    "setting --nvidia-cdi-hook-path defaults to /usr/bin/nvidia-ctk",
    "setting --nvidia-ctk-path defaults to /usr/bin/nvidia-ctk",
]
# Unset, these two now start the new pod before the old one stops. Given, they mean what they did.
SURGE = ["updateStrategy.rollingUpdate.maxSurge = 0", "updateStrategy.rollingUpdate.maxUnavailable = 1"]


def test_children_run_this_checkout():
    """Today's code is this checkout's, whatever else is installed."""
    done = TODAY.python("-c", "import deviceplugin; print(deviceplugin.__file__)")
    assert done.stdout.startswith(f"{CHECKOUT}/deviceplugin/")


def test_commands_and_flags():
    """Every command, argument and flag of the release remains, with its choices and its default."""
    assert_kept("commands", declared.commands(TODAY), changed=LOOKED_FOR)


def test_settings():
    """Every flag, variable and config key of the release still reaches its setting, which takes the same words."""
    assert_kept("settings", declared.settings(TODAY))


def test_chart_values():
    """Every value of the release's chart remains, with its default."""
    assert_kept("chart", declared.chart_values(TODAY), changed=SURGE)


def test_python_names():
    """The Python names that the release's docs offer import from the same places and take the same arguments."""
    assert_kept("names", declared.names(TODAY))


def test_entry_point():
    """The installed `gpuplug` command is still `deviceplugin.cli:main`."""
    setup = configparser.ConfigParser()
    setup.read(CHECKOUT / "setup.cfg")
    assert "gpuplug = deviceplugin.cli:main" in setup["options.entry_points"]["console_scripts"]
