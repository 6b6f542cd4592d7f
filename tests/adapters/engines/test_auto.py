"""The plug-ins' default sync mode, in the part that both engines share."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from dsa_comm import Broadcaster, CommError
from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.metrics import metric
from dsa_runtime.adapters.engines.schedule import Schedule
from dsa_runtime.adapters.sglang import runner
from dsa_runtime.adapters.vllm import worker
from dsa_runtime.auto.calibration import Calibration
from dsa_runtime.config.plugin import PluginConfig
from tests.auto.test_groups import COSTS, LARGE, SMALL, K, counting_collectives
from tests.comm.engine import coordinator
from tests.indexer.tied_batches import TiedBatch
from tests.ranks import run_ranks

CPU = torch.device("cpu")


def lengths_in(read, batch, first=0, rows=9, tokens_per_key=1):
    schedule = Schedule()
    found = schedule.during(lambda: schedule.lengths(first, rows, tokens_per_key), read, batch)
    assert schedule.lengths(first, rows, tokens_per_key) is None, "the step is over"
    return None if found is None else found.tolist()


def test_both_engines_steps_give_each_rows_length():
    step = SimpleNamespace(
        scheduled_cached_reqs=SimpleNamespace(req_ids=["old"], num_computed_tokens=[99]),
        scheduled_new_reqs=[SimpleNamespace(req_id="new", num_computed_tokens=38)],
        num_scheduled_tokens={"new": 3, "old": 1},
    )
    assert lengths_in(worker._sequences, step) == [100, 39, 40, 41]
    assert lengths_in(worker._sequences, step, 1, 2, tokens_per_key=4) == [9, 10]
    batch = SimpleNamespace(
        input_ids=torch.zeros(4), seq_lens_cpu=torch.tensor([41, 100]), extend_seq_lens_cpu=[3, 1]
    )
    assert lengths_in(runner._sequences, batch) == [100, 39, 40, 41]
    batch.extend_seq_lens_cpu = None  # a step that verifies drafts
    assert lengths_in(runner._sequences, batch) == [40, 41, 99, 100]
    batch.seq_lens_cpu = None
    assert lengths_in(runner._sequences, batch) is None


def _on_two_ranks(rank):
    dist.init_process_group("gloo")
    group, indexers = coordinator(dist.group.WORLD), EngineIndexers(PluginConfig())
    alone = indexers.for_group(group, CPU)
    assert alone.runtime.group.size == 1, "start-up has not measured this group"
    with mock.patch.object(Calibration, "run", return_value=COSTS):
        indexers.open(group, CPU, context_tokens=3000)
    indexer, divided = indexers.for_group(group, CPU), []
    for sequences in (SMALL, LARGE, SMALL):
        own = TiedBatch(0, sequences, "cpu", width=3 * 4096).on_rank(rank)  # past the context
        with counting_collectives() as sent, mock.patch.object(Broadcaster, "exchange") as compared:
            step = partial(indexers.select, indexer, *own, k=K)
            found = indexers.schedule.during(step, list, sequences)
        assert torch.equal(found, alone.select(*own, k=K))
        assert not compared.called, "the scheduler's lengths need no comparison"
        divided.append(sent.call_count)
    counted = [metric("auto_calls", outcome=each).value for each in ("divided", "replicated")]

    unreachable = EngineIndexers(PluginConfig())
    with mock.patch.object(unreachable, "broadcaster", side_effect=CommError("no route")):
        unreachable.open(group, CPU, context_tokens=3000)
    return divided, counted, unreachable.sync


def test_by_default_the_schedulers_lengths_decide_which_steps_are_divided():
    assert run_ranks(2, _on_two_ranks) == [([0, 1, 0], [1, 2], "replicated")] * 2
