import threading

from deviceplugin.daemon.folder_watch import FolderWatch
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


def test_edit_through_a_link_is_noticed(tmp_path):
    """The config is a link into another folder. Without an event, the agent would wait minutes for its timer."""
    target, link = tmp_path / "checkout" / "config.yaml", tmp_path / "config.yaml"
    target.parent.mkdir()
    target.write_text("flags: {gdsEnabled: false}")
    link.symlink_to(target)
    config = Reloader(lambda: resolve(("plugin",), {"config_file": [str(link)]}, {}).settings)
    changed = threading.Event()
    watch = FolderWatch(changed.set)
    watch.follow(config.folders())

    link.write_text("flags: {gdsEnabled: true}")
    assert changed.wait(10)
    watch.follow([])
    assert config.reload_if_due(forced=False)
    assert config.settings.gds_enabled
