"""What a miles trainer calls at start-up: our top-k, and replay from compressed recordings."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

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
from dsa_runtime.recordings.report import ReplayReport
from dsa_runtime.training.masked_logits import masked_topk

_TOPK = "miles_plugins.models.dsa_topk"
_BACKENDS = ("torch", "flashinfer")
_ACTOR = "miles.backends.megatron_utils.actor"
_GLM5 = "miles_plugins.models.glm5.glm5"
_PARALLEL_STATE = "miles.backends.training_utils.parallel:get_parallel_state"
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


def install_replay(args: Any, *, overlap: bool = False) -> None:
    """`install`, and replay the samples' recordings. Pass this as `--custom-megatron-init-path`.

    It turns miles's replay on in the trainer alone, so SGLang's own capture stays off.
    Each rollout's report goes to miles's log.

    Args:
        overlap: also make the model's own selection, to report how far the two agree.
    """
    if args.qkv_format != "thd" or args.context_parallel_size != 1:
        raise ConfigError(
            "miles replays with --qkv-format thd and --context-parallel-size 1, "
            f"got {args.qkv_format} and {args.context_parallel_size}"
        )
    install(args)
    config = find("miles.utils.hf_config:load_hf_config")(args.hf_checkpoint)
    model, actor = RecordedModel.of(describe(config)), find(_ACTOR)
    fill, log = find(f"{_ACTOR}:fill_replay_data"), find(f"{_ACTOR}:log_perf_data")
    reports: list[ReplayReport] = []  # one for each of this rank's micro-batches of a rollout
    actor.fill_replay_data = functools.partial(_fill_queues, fill, model, overlap, reports)
    actor.log_perf_data = functools.partial(_log_report, log, reports)
    args.use_indexer_replay = args.use_rollout_indexer_replay = True


def install_replay_with_overlap(args: Any) -> None:
    """`install_replay(args, overlap=True)`, to pass as `--custom-megatron-init-path`."""
    install_replay(args, overlap=True)


@dataclass
class _QueuedRows:
    """Stands in miles's queue for one layer's rows of one micro-batch. miles calls only `to`."""

    replay: BatchReplay
    layer: int
    lengths: Sequence[int]
    rows: int
    """The micro-batch's tokens, with the padding at its end."""
    awaits_overlap: bool
    """Whether these rows have yet to be compared with the model's own selection."""
    stops: dict[int, int] | None = None
    """Set by the first pass over these rows. Later passes repeat it, and are not reported."""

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

        replay = LayerReplay(self.replay, self.layer, self.stops)
        indices, self.stops = replay.select(layout, nothing), replay.stops
        return indices


def _fill_queues(
    theirs: Callable[..., None],
    model: RecordedModel,
    overlap: bool,
    reports: list[ReplayReport],
    /,
    **given: Any,
) -> None:
    """miles's `fill_replay_data`, which would hold every layer's rows of a rollout uncompressed."""
    if given["data_key"] != _FIELD:  # the replay of expert routing
        return theirs(**given)
    if _FIELD not in given["rollout_data"]:
        raise ConfigError(
            "the samples have no recordings; pass --custom-generate-function-path "
            "dsa_runtime.adapters.miles.generate, or call store_recording in your own function"
        )
    modules = (module for chunk in given["models"] for module in chunk.modules())
    if not given["replay_list"] and any(hasattr(each, "self_attention") for each in modules):
        raise ConfigError(
            f"nothing would be replayed: miles replays only in the layers of {_GLM5}, and this "
            "model has others; for Megatron-Core's DSAttention, use dsa_runtime.adapters.megatron"
        )
    # miles imports these layers as it builds the model, which is after `install_replay`.
    layers: Any = sys.modules.get(_GLM5)
    if layers is not None and getattr(layers.lighting_indexer, "func", None) is not _run_indexer:
        layers.lighting_indexer = functools.partial(_run_indexer, layers.lighting_indexer)
    iterator = given["data_iterator"][0]
    multiple = find(_PARALLEL_STATE)().tp.size * given["args"].data_pad_size_multiplier
    reports.clear()
    iterator.reset()
    for _ in range(sum(given["num_microbatches"])):
        batch, recordings = iterator.get_next([_FIELD, "tokens"]), []
        for number, (array, ids) in enumerate(zip(batch[_FIELD], batch["tokens"], strict=True)):
            recordings.append(from_array(array))
            check_sample(f"recording {number}", recordings[-1], ids, model)
            # The last token may not be the recorded one, and miles has no use for its row.
            recordings[-1] = recordings[-1][: len(ids) - 1]
        lengths = [len(ids) for ids in batch["tokens"]]
        replay = BatchReplay(recordings, None, model.k)
        rows = -(-sum(lengths) // multiple) * multiple
        reports.append(replay.report)
        for queue in given["replay_list"]:
            queued = _QueuedRows(replay, queue.stream_idx, lengths, rows, overlap)
            queue.top_indices_list.append(queued)
    del given["rollout_data"][_FIELD]
    iterator.reset()
    return None


def _run_indexer(theirs: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """miles's `lighting_indexer`, which would score every row and key before it replays.

    Its layers discard the scores that it returns. A replay returns scores with no columns.
    """
    manager = find("miles.utils.replay_base:indexer_replay_manager")
    if manager.stage == "replay_forward":
        _compare_once(manager, lambda: theirs(*args, **options)[1])
    if not manager.stage.startswith("replay") or manager.enable_check_replay_result:
        return theirs(*args, **options)
    queries, keys, *_, k = args
    unscored = queries.new_empty((), dtype=torch.float32).expand(len(queries), len(keys))
    return unscored[:, :0], manager.get_topk_fn(dsa_topk, return_probs=False)(unscored, k)


def _compare_once(manager: Any, select: Callable[[], Tensor]) -> None:
    """Report the overlap of the rows that miles takes next, if that is wanted and not yet done."""
    queue = manager.get_current()
    queued: _QueuedRows = queue.top_indices_list[queue.forward_index]
    if not queued.awaits_overlap:
        return
    manager.stage = "fallthrough"  # in which miles selects for itself
    try:
        with torch.no_grad():  # a checkpoint must save the same tensors as its repeat does
            own = select()
    finally:
        manager.stage = "replay_forward"
    queued.replay.report.add_overlap(queued.layer, queued.to(own.device), own)
    queued.awaits_overlap = False


def _log_report(
    theirs: Callable[..., None],
    reports: list[ReplayReport],
    /,
    *args: Any,
    extra_metrics: dict[str, float] | None = None,
) -> None:
    """miles's `log_perf_data`, which every rank calls once it has trained on a rollout."""
    group = find("miles.utils.distributed_utils:get_gloo_group")()
    gathered: list[Any] = [None] * group.size()
    # The ranks of a tensor-parallel group all replay the same rows.
    counted = reports if find(_PARALLEL_STATE)().tp.rank == 0 else []
    torch.distributed.all_gather_object(gathered, sum(counted, ReplayReport()), group)
    report = sum(gathered, ReplayReport())
    metrics: dict[str, float] = {"rollout/dsa_replayed_rows": report.replayed_rows}
    if report.overlap is not None:
        metrics["rollout/dsa_overlap"] = report.overlap
    for layer, overlap in report.overlap_by_layer.items():
        metrics[f"rollout/dsa_overlap_layer_{layer}"] = overlap
    theirs(*args, extra_metrics=metrics | (extra_metrics or {}))
