"""Our collectives get the time that the engine's own group allows. This test needs no engine."""

from datetime import timedelta

import torch
import torch.distributed as dist

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.config.plugin import PluginConfig
from tests.comm.engine import coordinator
from tests.ranks import run_ranks


def _timeouts(rank):
    dist.init_process_group("gloo")
    indexers, timeouts = EngineIndexers(PluginConfig()), []
    for timeout in (timedelta(hours=1), timedelta(seconds=45), None):  # --dist-timeout
        group = coordinator(dist.new_group(timeout=timeout))
        indices = torch.full((2, 4), rank + 7, dtype=torch.int32)
        broadcaster = indexers.broadcaster(group, indices.device)
        broadcaster.broadcast(indices)
        assert indices.unique().tolist() == [7]
        timeouts.append(broadcaster._timeout)
        broadcaster.close()
    return timeouts


def test_the_broadcast_waits_as_long_as_the_engine_would():
    assert run_ranks(2, _timeouts) == [[3600, 45, 1800]] * 2
