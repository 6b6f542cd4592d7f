"""SGLang's broadcast is given the time that SGLang's own group allows. It needs no SGLang."""

from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from dsa_runtime.adapters.sglang import plugin
from dsa_runtime.config.plugin import PluginConfig
from tests.comm.engine import coordinator
from tests.ranks import run_ranks


def _timeouts(rank):
    dist.init_process_group("gloo")
    parallel = SimpleNamespace()
    plugin.find = lambda target: lambda: parallel
    hooks = plugin._Hooks(PluginConfig())
    for timeout in (timedelta(hours=1), timedelta(seconds=45), None):  # --dist-timeout
        parallel.attn_tp_group = coordinator(dist.new_group(timeout=timeout))
        indices = torch.full((2, 4), rank + 7, dtype=torch.int32)
        hooks.broadcast(indices)
        assert indices.unique().tolist() == [7]
    timeouts = [each._timeout for each in hooks.indexers._broadcasters.values()]
    for each in hooks.indexers._broadcasters.values():
        each.close()
    return timeouts


def test_the_broadcast_waits_as_long_as_the_engine_would():
    assert run_ranks(2, _timeouts) == [[3600, 45, 1800]] * 2
