"""Megatron-Core's real layers on two ranks over gloo, against the same model on one."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from dsa_runtime.adapters.megatron import attach
from dsa_runtime.recordings.errors import RecordingError
from tests.adapters.trainers.real_megatron import (
    LAYERS,
    attended,
    gradients,
    import_dsa,
    needs_megatron,
    on_device,
    packing,
    random_recording,
    small_gpt,
    split_as,
    token_ids,
)
from tests.ranks import run_ranks

pytestmark = needs_megatron
LENGTHS = [8, 16]
RECOMPUTED = {
    **{"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "dsa_indexer_topk_freq": 2,
}
SPLITS = {
    "alone": {},
    "tensor": {"tensor_model_parallel_size": 2},
    "pipeline": {"pipeline_model_parallel_size": 2},
    "context": {"context_parallel_size": 2},
}
CONFIGS = {
    "tensor": {"sequence_parallel": True},
    "pipeline": {"deallocate_pipeline_outputs": True, "batch_p2p_comm": False},
    "context": {"cp_comm_type": "allgather"},
}


class CudaIsCpu(torch.overrides.TorchFunctionMode):
    """Megatron's schedules make their counters with `device="cuda"`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def recordings_of(micro_batch):
    return [random_recording(n - 1, n + micro_batch, sources=[0, 0, 2, 2]) for n in LENGTHS]


def own_rows(rank, split):
    """Context parallelism gives a rank one quarter from each half of a sequence."""
    rows = torch.arange(sum(LENGTHS))
    if split != "context":
        return rows
    return torch.cat([each.chunk(4)[i] for each in rows.split(LENGTHS) for i in (rank, 3 - rank)])


def train(rank, split):
    """Three micro-batches through Megatron's own schedule."""
    from megatron.core.pipeline_parallel import get_forward_backward_func

    model = small_gpt("cpu", **RECOMPUTED, **SPLITS[split], **CONFIGS.get(split, {}))
    ours, rows, logits, recorded = attach([model]), own_rows(rank, split), [], []

    def loss_of(output):
        logits.append(output.detach().clone())
        return output.square().mean(), {}

    def forward_step(numbers, model):
        number = next(numbers)
        ids = token_ids(1, sum(LENGTHS), seed=number)[:, rows]
        forward = functools.partial(model, ids, None, None)
        with ours.replay(recordings_of(number)):
            if split == "context":
                with pytest.raises(RecordingError, match="context parallelism"), ours.record():
                    forward(packed_seq_params=packing(LENGTHS, "cpu"))
                return forward(packed_seq_params=packing(LENGTHS, "cpu")), loss_of
            with ours.record() as found:
                output = forward(packed_seq_params=packing(LENGTHS, "cpu"))
        recorded.append([each.indices for each in found])
        return output, loss_of

    with attended() as seen:
        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(range(3)),
            model=model,
            num_microbatches=3,
            seq_length=sum(LENGTHS),
            micro_batch_size=1,
        )
    first = model.decoder.layers[0].layer_number - 1
    of_indexers = {
        (first + int(name.split(".")[2]), name.rpartition("indexer.")[2]): gradient
        for name, gradient in gradients(model).items()
        if "indexer" in name
    }
    return {"logits": logits, "recorded": recorded, "indexers": of_indexers, "seen": seen}


def every_split(rank, folder):
    dist.init_process_group("gloo")
    found = {}
    import_dsa()
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    # Megatron leaves sequence parallelism to Transformer Engine's norm, for its weight's gradient.
    WrappedTorchNorm.__new__ = lambda _, config, hidden_size, eps: nn.LayerNorm(hidden_size, eps)
    for split, sizes in SPLITS.items():
        with split_as(**sizes), on_device("cpu"), CudaIsCpu():
            found[split] = train(rank, split)
    torch.save(found, folder / str(rank))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(2, every_split, folder, seconds=280)
    return [torch.load(folder / str(rank)) for rank in range(2)]


def test_tensor_parallel_ranks_attend_alike_and_train_as_one(ranks):
    for found in ranks:
        assert_close(found["tensor"], found["alone"], atol=1e-3, rtol=2e-2)
    assert_close(ranks[0]["tensor"]["indexers"], ranks[1]["tensor"]["indexers"], atol=0, rtol=0)


def test_each_pipeline_stage_replays_and_records_its_own_layers(ranks):
    first, last, whole = ranks[0]["pipeline"], ranks[1]["pipeline"], ranks[0]["alone"]
    assert_close(last["logits"], whole["logits"])
    assert_close(first["indexers"] | last["indexers"], whole["indexers"])
    for number in range(3):
        stages = first["recorded"][number], last["recorded"][number]
        for early, late, wanted in zip(*stages, recordings_of(number), strict=True):
            assert (early[:, LAYERS // 2 :] == -1).all()
            assert torch.equal(early.maximum(late)[:-1], wanted.indices)


def test_context_parallel_ranks_replay_their_own_rows(ranks):
    for rank, found in enumerate(ranks):
        rows = own_rows(rank, "context")
        wanted = [each[:, rows] for each in found["alone"]["seen"]]
        assert_close(found["context"]["seen"], wanted)
        assert_close(
            found["context"]["logits"],
            [each[:, rows] for each in found["alone"]["logits"]],
            atol=1e-4,
            rtol=0,
        )
