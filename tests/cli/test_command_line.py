"""Help and completion."""

import re
import shlex

import click
import pytest
from click.shell_completion import BashComplete
from click.testing import CliRunner

from deviceplugin.cli import main
from deviceplugin.cli.help import RareOption


def commands(command=main, path=()):
    yield path, command
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(None, name), (*path, name))


def test_every_command_has_an_example_with_flags_that_exist():
    known = dict(commands())
    for path, command in known.items():
        examples = re.findall(r"(?:^ +|sudo |-- )gpuplug (.*)", command.help.partition("Example")[2], re.MULTILINE)
        assert examples, path
        for words in (shlex.split(example.partition(" -- ")[0]) for example in examples):
            named = known.get(tuple(words[:2])) or known[words[0],]
            assert {word for word in words if word.startswith("-")} <= {o for p in named.params for o in p.opts}, words


def test_help_fits_a_screen_and_help_all_has_every_flag():
    for path, command in commands():
        brief = CliRunner().invoke(main, [*path, "--help"], terminal_width=100).output
        assert len(brief.splitlines()) <= 50, path
        options = [option for option in command.params if isinstance(option, click.Option) and not option.hidden]
        assert all(option.opts[0] in brief for option in options if not isinstance(option, RareOption)), path
        if any(isinstance(option, RareOption) for option in options):
            whole = CliRunner().invoke(main, [*path, "--help-all"]).output
            assert "--log-format" not in brief
            assert all(option.opts[0] in whole for option in options), path


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("he", ["health", "helper"]),
        ("hold x --if-b", ["--if-busy"]),
        ("status --log-f", ["--log-format"]),
        ("serve --mig-strategy m", ["mixed"]),
        ("serve --device-list-strategy envvar,cdi-c", ["envvar,cdi-cri"]),
        ("dra --feature-gates Dyn", ["DynamicMIG"]),
        ("serve --config-file /et", ["/et"]),
        ("config check con", ["con"]),
        ("serve --simulate ./ho", ["./ho"]),
        ("serve --simulate pc", ["pcie"]),
        ("demo --simulate pc", ["pcie"]),
        ("config check --simulate pc", ["pcie"]),
    ],
)
def test_completion(typed, offered):
    *words, last = typed.split()
    assert [item.value for item in BashComplete(main, {}, "gpuplug", "_").get_completions(words, last)] == offered
