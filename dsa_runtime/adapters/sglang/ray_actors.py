"""Takes the plug-in into the scheduler processes that Ray starts for `--use-ray`."""

from typing import Any

from dsa_runtime.adapters.engines.patches import Function
from dsa_runtime.adapters.finding import find
from dsa_runtime.config.plugin import plugin_variables


class RayActors:
    def __init__(self) -> None:
        self._replaced = False

    def create(self, theirs: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._replaced:
            module, self._replaced = find("sglang.srt.ray.engine"), True
            stock: Any = module.SchedulerActor.__ray_actor_class__

            class SchedulerWithPlugins(stock):  # type: ignore[misc]
                def __init__(self, *args: Any, **kwargs: Any) -> None:
                    find("sglang.srt.plugins:load_plugins")()
                    super().__init__(*args, **kwargs)

            as_actor = find("ray:remote")(runtime_env={"env_vars": plugin_variables()})
            module.SchedulerActor = as_actor(SchedulerWithPlugins)
        return theirs(*args, **kwargs)
