"""The plug-in reaches the workers of a Ray cluster that was started without its variables."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile

import pytest

from bench.engines.launching import advertise_entry_points
from tests.adapters.engines.installed import interpret_triton, let_torchvision_import, skip_without

# Ray stays on the loopback address, and reports no usage.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def is_attached(engine):
    """Whether this process's top-k is ours, and with which settings."""
    from dsa_runtime.adapters.finding import find
    from dsa_runtime.adapters.survey import FEATURES
    from dsa_runtime.config.plugin import PluginConfig

    (topk,) = (each for each in FEATURES[engine] if each.name == "the top-k")
    config = PluginConfig.from_environment()
    return [hasattr(find(topk.patches[0].target), "__wrapped__"), config and config.verify]


def prepare_imports():
    interpret_triton()
    let_torchvision_import()


def in_sglang(ray):
    """SGLang's own function starts the actor, which leaves out the scheduler's GPU work."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.ray import engine

    @ray.remote
    class SchedulerActor:
        def __init__(self, **arguments):
            self.found = is_attached("sglang")

        def get_info(self):
            return self.found

    engine.SchedulerActor = SchedulerActor
    load_plugins()
    group = ray.util.placement_group([{"GPU": 1}])
    ranks = {"gpu_id": 0, "tp_rank": 0, "pp_rank": 0, "dp_rank": 0}
    addresses = {"dist_init_addr": "127.0.0.1:1", "rank0_node_ip": "127.0.0.1"}
    actor = engine._create_scheduler_actor(
        group, 0, server_args=None, port_args=None, **ranks, **addresses
    )
    return ray.get(actor.get_info.remote())


def in_vllm(ray):
    """With the variables that vLLM's `CoreEngineActorManager` gives its engines."""
    from vllm.plugins import load_general_plugins
    from vllm.v1.engine import utils

    @ray.remote
    def engine_core():
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        return is_attached("vllm")

    load_general_plugins()
    variables = {
        name: os.environ[name] for name in utils.get_env_vars_to_copy() if name in os.environ
    }
    return ray.get(engine_core.options(runtime_env={"env_vars": variables}).remote())


@pytest.mark.timeout(400)
@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_the_plug_in_reaches_rays_workers(engine, tmp_path):
    skip_without(engine)
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs ray: make test-engines")
    path = os.pathsep.join([advertise_entry_points(tmp_path), *sys.path])
    command = sys.executable, "-m", __name__, engine, str(tmp_path / "found")
    subprocess.run(command, env=os.environ | _LOCAL | {"PYTHONPATH": path}, check=True)
    assert json.loads((tmp_path / "found").read_text()) == [True, 7]


def main(engine, answer):
    import ray

    # Ray's dashboard process asks the clouds' metadata addresses where it runs, even with the
    # dashboard and usage reports off. Actors do not need that process, so it is never started.
    assert callable(ray._private.node.Node.start_api_server)
    ray._private.node.Node.start_api_server = lambda *_, **__: None
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # the cluster has one GPU in name only
    with tempfile.TemporaryDirectory() as folder:
        ray.init(
            "local",
            num_cpus=1,
            num_gpus=1,
            object_store_memory=80 * 2**20,
            include_dashboard=False,
            runtime_env={"worker_process_setup_hook": f"{__spec__.name}.prepare_imports"},
            _node_ip_address="127.0.0.1",
            _temp_dir=folder,
        )
        try:
            os.environ.update(DSA_RUNTIME_PLUGIN="1", DSA_RUNTIME_VERIFY="7")
            prepare_imports()
            with open(answer, "w") as file:
                json.dump({"sglang": in_sglang, "vllm": in_vllm}[engine](ray), file)
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
