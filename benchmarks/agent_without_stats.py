"""`gpuplug agent` with everything about stats left out: the floor for what they cost an agent that nobody asks."""

import runpy
import sys
import types


class Nothing:
    def __init__(self, *_arguments: object, **_options: object) -> None:
        pass

    def __getattr__(self, _name: str) -> type["Nothing"]:
        return Nothing


for name in ("agent.stats.routes", "agent.stats.service", "gpu.stats"):
    module = sys.modules[f"deviceplugin.{name}"] = types.ModuleType(name)
    module.StatsSocket = module.StatsService = module.StatsReader = Nothing
    module.stats_routes = lambda _service: {"/stats": Nothing}

runpy.run_module("deviceplugin", run_name="__main__")
