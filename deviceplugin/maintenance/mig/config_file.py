"""Finds and reads the file that `--mig-config-file` names."""

from pathlib import Path

from deviceplugin.errors import BadInputError, describe
from deviceplugin.maintenance.mig.config import parse_mig_configs
from deviceplugin.model.mig import MigConfigs
from deviceplugin.parsing.documents import MAX_BYTES
from deviceplugin.parsing.files import read_file
from deviceplugin.settings.table import Settings
from deviceplugin.state.paths import Paths


def config_path(settings: Settings) -> Path | None:
    return Paths(settings).given_file(settings.mig_config_file).absolute() if settings.mig_config_file else None


def read_configs(settings: Settings) -> MigConfigs:
    if (path := config_path(settings)) is None:
        return {}
    try:
        return parse_mig_configs(read_file(path, MAX_BYTES), settings.mig_config_file)
    except OSError as error:
        raise BadInputError(f"cannot read {describe(error)}", "check --mig-config-file") from None
