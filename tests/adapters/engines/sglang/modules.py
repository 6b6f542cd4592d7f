"""SGLang's own indexer, cache, attention backend and metadata, put together on either device."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch

from bench.engines.tiny_model import CONFIG
from tests.adapters.engines.batches import HEADS, PAGES, K, Requests, padded
from tests.adapters.engines.installed import as_if_on_a_gpu

LAYER, DRAFTS = 1, 3
# SGLang's mode, lengths, new tokens
STEPS = {
    "decode": ("DECODE", [300, 9, 130], [1, 1, 1]),
    "verify": ("TARGET_VERIFY", [300, 9, 41], [3, 3, 3]),
    "draft": ("DRAFT_EXTEND_V2", [300, 9, 41], [3, 3, 3]),
    "prefill": ("EXTEND", [70, 3, 180], [70, 3, 180]),
    "cached prefixes": ("EXTEND", [500, 64, 130], [20, 10, 66]),
    "prefills and decodes": ("MIXED", [130, 77, 300, 9], [30, 5, 1, 1]),
}


class OnDeviceZero(torch.Tensor):
    """SGLang's prefill asks for a device with an index."""

    device = torch.device("cpu", 0)
    __torch_function__ = torch._C._disabled_torch_function_impl


@contextlib.contextmanager
def server(group=None, **arguments):
    from sglang.srt.runtime_context import get_context, get_parallel

    group = group or SimpleNamespace(world_size=1, rank_in_group=0)
    backends = dict.fromkeys(("dsa_prefill_backend", "dsa_decode_backend"), "flashmla_sparse")
    given = {"device": "cpu", "speculative_num_draft_tokens": DRAFTS, **backends, **arguments}
    with (
        get_context().override_server_args(tp_size=group.world_size, **given),
        get_parallel().override(attn_tp_group=group, attn_dcp_rank=0),
    ):
        yield


def make_layer(kind=None, heads=HEADS, **config):
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer

    sizes = 16, heads, 128, 0, K, 16, 64 * PAGES, 1e4
    layer = (kind or Indexer)(*sizes, LAYER, "ue8m0", config=SimpleNamespace(**config))
    layer.sm_count = 132
    return layer


def make_pool(pages, ratio=1):
    from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool

    sizes = 64 * ratio * len(pages), 64 * ratio, 8, torch.bfloat16, 8, 2
    pool = DSATokenToKVPool(*sizes, pages.device.type, 128, False, 16, index_kpool=ratio)
    pool.get_index_k_with_scale_buffer(LAYER)[: len(pages)] = pages
    return pool


def make_backend(requests):
    from sglang.srt.layers.attention import dsa_backend
    from transformers import PretrainedConfig

    slots, ratio, config = requests.token_slots, requests.ratio, PretrainedConfig()
    vars(config).update(CONFIG, index_topk=K * ratio, index_kpool=ratio)
    runner = mock.MagicMock(
        device=requests.device.type,
        gpu_id=0,
        page_size=64 * ratio,
        is_draft_worker=False,
        hisparse_coordinator=None,
        runner_ids=None,
        kv_cache_dtype=torch.bfloat16,
        token_to_kv_pool=make_pool(requests.pages, ratio),
        req_to_token_pool=SimpleNamespace(
            req_to_token=slots, row_width=slots.shape[1], size=len(slots)
        ),
        model_config=SimpleNamespace(hf_config=config, context_len=slots.shape[1], **CONFIG),
    )
    with mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)):
        backend = dsa_backend.DeepseekSparseAttnBackend(runner)
    backend.supports_mha_one_shot = False
    return backend


@contextlib.contextmanager
def building_metadata():
    """Lets the attention backend work without a GPU. Yields the stand-in for its top-k's plan."""
    from sglang.srt.layers.attention.dsa import kpool_plan

    with (
        mock.patch("sglang.kernels.ops.attention.dsv4.topk.plan_topk_v2") as planning,
        mock.patch.multiple(kpool_plan, is_cuda=lambda: True, _get_deep_gemm=lambda: None),
        as_if_on_a_gpu(),
    ):
        planning.side_effect = lambda lengths: lengths.new_zeros(len(lengths) + 1, 2)
        yield planning


def start(model, draft=False, backend=None, **config):
    """What a model runner does once `model` is loaded. Returns the runner."""
    from sglang.srt.model_executor import model_runner

    runner = mock.MagicMock(model=model, device="cpu", is_draft_worker=draft)
    runner.model_config.hf_text_config = CONFIG | {"index_topk": K} | config
    runner.model_config.context_len = 4096
    model_runner.ModelRunner.alloc_memory_pool(runner)
    assert runner.kv_cache_configurator.configure.called
    backend = backend or make_backend(Requests([1], [1], getattr(model, "index_kpool", 1)))
    around = "configure_aux_hidden_state_capture", "resolve_attention_backend_strs"
    stand_ins = dict.fromkeys((*around, "check_verify_scratch_writers"), mock.DEFAULT)
    built = mock.Mock(return_value=mock.Mock(attn_backend=backend))
    with (
        mock.patch.multiple(model_runner, **stand_ins, build_attention_backends=built, create=True),
        mock.patch.object(model_runner, "init_dcp_prefill_crossover", create=True),
        building_metadata(),
    ):
        model_runner.ModelRunner.init_attention_backends(runner)
    return runner


class Step:
    """One forward pass of `requests`. `ragged`: attention wants offsets instead of slots."""

    def __init__(self, requests, mode, ragged=False):
        from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode

        self.requests, self.backend, count = requests, make_backend(requests), len(requests.new)
        self.backend.dsa_kv_cache_store_fp8 = ragged
        lengths = requests.lengths - (DRAFTS if mode == "TARGET_VERIFY" else 0)
        self.batch = ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=count,
            input_ids=torch.zeros_like(requests.owners),
            req_pool_indices=torch.arange(count, device=requests.device),
            seq_lens=lengths,
            out_cache_loc=torch.zeros_like(requests.owners),
            seq_lens_sum=int(lengths.sum()),
            seq_lens_cpu=lengths.cpu(),
            extend_num_tokens=len(requests.owners),
            extend_seq_lens=requests.new.int(),
            extend_seq_lens_cpu=requests.new.tolist(),
            extend_prefix_lens_cpu=(requests.lengths - requests.new).tolist(),
        )
        with building_metadata() as self.planning, self.running():
            self.backend.init_forward_metadata(self.batch)
        self.metadata = self.backend.get_indexer_metadata(LAYER, self.batch)

    @contextlib.contextmanager
    def running(self):
        from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

        with forward_context(ForwardContext(self.backend)):
            yield

    def select(self, layer, padding=0, engine_scores=False, **options):
        """What `Indexer.forward_cuda` does once it has the queries and has stored the keys."""
        from sglang.srt.layers.attention.dsa import dsa_indexer

        queries, weights = (padded(each, padding) for each in self.requests.inputs)
        prefills = self.batch.forward_mode.is_extend_without_speculative()
        method = layer._get_topk_ragged if prefills else layer._get_topk_paged
        if prefills and engine_scores:
            queries = queries.as_subclass(OnDeviceZero)
        with self.running():
            out = method(self.batch, LAYER, queries, weights[:, :, None], self.metadata, **options)
        return dsa_indexer._broadcast_indexer_topk_from_rank0(out)
