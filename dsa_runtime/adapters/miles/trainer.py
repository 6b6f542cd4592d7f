"""What a miles trainer calls at start-up: our top-k, and replay from compressed recordings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsa_runtime.adapters.finding import find
from dsa_runtime.adapters.miles.arrays import check_sample
from dsa_runtime.adapters.miles.rollout import from_array
from dsa_runtime.adapters.trainers.batch_replay import BatchReplay
from dsa_runtime.adapters.trainers.layer_replay import LayerReplay
from dsa_runtime.adapters.trainers.layout import TokenLayout
from dsa_runtime.errors import ConfigError, UnavailableError
from dsa_runtime.models.families.registry import describe
from dsa_runtime.recordings.recorded_model import RecordedModel
from dsa_runtime.training.masked_logits import masked_topk

_TOPK = "miles_plugins.models.dsa_topk"
_BACKENDS = ("torch", "flashinfer")
_ACTOR = "miles.backends.megatron_utils.actor"
_FIELD = "rollout_indexer_topk"


def dsa_topk(logits: Tensor, topk: int) -> Tensor:
    """What miles's `get_dsa_topk_fn` returns: int32 `[..., topk]`, never a column that is -inf."""
    return masked_topk(logits, topk)


def install(args: object = None) -> None:
    """Make each of miles's top-k backends ours. Pass this as `--custom-megatron-init-path`.

    miles's models import `get_dsa_topk_fn` by name, so we replace the functions that it returns.
    """
    module = find(_TOPK)
    for backend in _BACKENDS:
        setattr(module, f"{backend}_dsa_topk", dsa_topk)
        if module.get_dsa_topk_fn(backend) is not dsa_topk:
            raise UnavailableError(f"this miles does not select with {_TOPK}.{backend}_dsa_topk")


def install_replay(args: Any) -> None:
    """`install`, and replay the samples' recordings. Pass this as `--custom-megatron-init-path`.

    It turns miles's replay on in the trainer alone, so SGLang's own capture stays off.
    """
    if args.qkv_format != "thd" or args.context_parallel_size != 1:
        raise ConfigError(
            "miles replays with --qkv-format thd and --context-parallel-size 1, "
            f"got {args.qkv_format} and {args.context_parallel_size}"
        )
    install(args)
    config = find("miles.utils.hf_config:load_hf_config")(args.hf_checkpoint)
    model, theirs = RecordedModel.of(describe(config)), find(f"{_ACTOR}:fill_replay_data")
    find(_ACTOR).fill_replay_data = functools.partial(_fill_queues, theirs, model)
    args.use_indexer_replay = args.use_rollout_indexer_replay = True


class _QueuedRows(NamedTuple):
    """Stands in miles's queue for one layer's rows of one micro-batch. miles calls only `to`."""

    replay: BatchReplay
    layer: int
    lengths: Sequence[int]
    rows: int
    """The micro-batch's tokens, with the padding at its end."""

    def to(self, device: torch.device | int) -> Tensor:
        """Decompress and check the rows. Those that no recording has are -1, as miles expects."""
        sizes = torch.tensor([*self.lengths, self.rows - sum(self.lengths)], device="cpu")
        owners = torch.tensor([*range(len(self.lengths)), -1], device="cpu")
        starts = (sizes.cumsum(0) - sizes).repeat_interleave(sizes)
        tokens = torch.arange(self.rows, device="cpu") - starts
        on_device = (tokens + 1).to(device), starts.int().to(device)
        layout = TokenLayout(len(self.lengths), owners.repeat_interleave(sizes), tokens, *on_device)

        def nothing(rows: Tensor | None) -> Tensor:
            return layout.key_starts.new_full((1, self.replay.k), -1)

        return LayerReplay(self.replay, self.layer).select(layout, nothing)


def _fill_queues(theirs: Callable[..., None], model: RecordedModel, /, **given: Any) -> None:
    """miles's `fill_replay_data`, which would hold every layer's rows of a rollout uncompressed."""
    if given["data_key"] != _FIELD:  # the replay of expert routing
        return theirs(**given)
    if _FIELD not in given["rollout_data"]:
        raise ConfigError(
            "the samples have no recordings; pass --custom-generate-function-path "
            "dsa_runtime.adapters.miles.generate, or call store_recording in your own function"
        )
    iterator = given["data_iterator"][0]
    ranks = find("miles.backends.training_utils.parallel:get_parallel_state")().tp.size
    multiple = ranks * given["args"].data_pad_size_multiplier
    iterator.reset()
    for _ in range(sum(given["num_microbatches"])):
        batch, recordings = iterator.get_next([_FIELD, "tokens"]), []
        for number, (array, ids) in enumerate(zip(batch[_FIELD], batch["tokens"], strict=True)):
            recordings.append(from_array(array))
            check_sample(f"recording {number}", recordings[-1], ids, model)
            # The last token may not be the recorded one, and miles has no use for its row.
            recordings[-1] = recordings[-1][: len(ids) - 1]
        lengths = [len(ids) for ids in batch["tokens"]]
        replay, rows = (
            BatchReplay(recordings, None, model.k),
            -(-sum(lengths) // multiple) * multiple,
        )
        for queue in given["replay_list"]:
            queue.top_indices_list.append(_QueuedRows(replay, queue.stream_idx, lengths, rows))
    del given["rollout_data"][_FIELD]
    iterator.reset()
    return None
