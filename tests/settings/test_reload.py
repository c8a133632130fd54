from deviceplugin.daemon.reload import Reloader
from deviceplugin.settings.resolve import resolve


def test_edit_during_start_up_is_noticed(tmp_path):
    """A file that is saved just after it was read is read again."""
    path = tmp_path / "config.yaml"
    path.write_text("flags: {gdsEnabled: false}")

    def load():
        settings = resolve(("plugin",), {"config_file": [str(path)]}, {}).settings
        if not settings.gds_enabled:
            path.write_text("flags: {gdsEnabled: true}")
        return settings

    config = Reloader(load)
    assert not config.settings.gds_enabled
    assert config.reload_if_due(forced=False)
    assert config.settings.gds_enabled
    assert not config.reload_if_due(forced=False)
