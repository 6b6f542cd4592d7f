"""The kernels that are timed. Each function turns a set of inputs into a call that selects.

Work that an engine does once a step, such as planning, happens before the call and is not timed.
"""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from bench.topk.cases import PAGE_SIZE, Case, Inputs
from dsa_runtime import select_topk
from dsa_runtime.config import KernelConfig
from dsa_runtime.jit.gpu import describe_gpu
from dsa_runtime.jit.launch import Launch
from dsa_runtime.jit.loader import Grid, KernelSource
from dsa_runtime.kernels.common.sources import SOURCES

Call = Callable[[], Tensor]
OURS, FLOOR, V2 = "native", "read floor", "SGLang v2"


class UnsupportedError(Exception):
    """The contender has no kernel for this case."""


def native(case: Case, inputs: Inputs) -> Call:
    return lambda: select_topk(
        inputs.scores, inputs.lengths, case.k, out=inputs.out, page_table=inputs.page_table
    )


_FLOOR = KernelSource(Path(__file__).with_name("read_floor.cu"), "read_floor", SOURCES)


def read_floor(case: Case, inputs: Inputs) -> Call:
    kernel, threads = _FLOOR.load(describe_gpu(0, KernelConfig()), {}), 256
    lengths, longest = inputs.lengths, case.length
    if case.batch.median:  # read as many scores, but spread evenly over the rows
        longest = int(lengths.sum()) // case.rows
        lengths = torch.full_like(lengths, longest)
    per_vector = 16 // inputs.scores.element_size()
    filling = -(-8 * kernel.gpu.multiprocessors // case.rows)
    blocks_per_row = min(filling, max(longest // (4 * threads * per_vector), 1))
    arguments = _FLOOR.arguments(
        row_vectors=inputs.scores.stride(0) // per_vector,
        scores_per_vector=per_vector,
        blocks_per_row=blocks_per_row,
    )
    grid = Grid(case.rows * blocks_per_row, threads)
    launch = Launch(kernel, grid, arguments, ("scores", "lengths", "out"))

    def call() -> Tensor:
        launch([tensor.data_ptr() for tensor in (inputs.scores, lengths, inputs.out)])
        return inputs.out

    return call


def torch_topk(case: Case, inputs: Inputs) -> Call:
    if case.paged:
        raise UnsupportedError
    return lambda: inputs.scores.topk(case.k, sorted=False).indices


def sgl_kernel(case: Case, inputs: Inputs) -> Call:
    import sgl_kernel

    if case.k != 2048 or case.dtype != torch.float32 or case.paged:
        raise UnsupportedError
    return lambda: sgl_kernel.fast_topk_v2(inputs.scores, inputs.lengths, case.k, None)


def flashinfer(case: Case, inputs: Inputs, repeatable: bool) -> Call:
    import flashinfer

    options = {"deterministic": repeatable, "tie_break": int(repeatable), "dsa_graph_safe": True}
    if inputs.page_table is not None:
        within = torch.arange(PAGE_SIZE, dtype=torch.int32, device="cuda")
        slots = (inputs.page_table[:, :, None] * PAGE_SIZE + within).flatten(1)
        transform, mapping = flashinfer.top_k_page_table_transform, slots
    else:
        transform, mapping = flashinfer.top_k_ragged_transform, torch.zeros_like(inputs.lengths)
    return lambda: transform(inputs.scores, mapping, inputs.lengths, case.k, **options)


def sglang_v2(case: Case, inputs: Inputs, repeatable: bool) -> Call:
    from sglang.kernels.ops.attention.dsv4 import topk

    scores, lengths, out = inputs.scores, inputs.lengths, inputs.out
    if case.batch.is_prefill or case.dtype != torch.float32:
        offsets = torch.zeros_like(lengths)
        launch = functools.partial(
            topk.topk_transform_ragged_v2, scores, lengths, out_offsets=offsets, out_indices=out
        )
    else:
        arguments = (scores, lengths, inputs.page_table, out, PAGE_SIZE, topk.plan_topk_v2(lengths))
        launch = functools.partial(topk.topk_transform_paged_v2, *arguments)

    def call() -> Tensor:
        launch(deterministic=repeatable)
        return out

    return call


def deep_select(case: Case, inputs: Inputs, ordered: bool) -> Call:
    from sglang.kernels.ops.attention import deep_select

    select = deep_select.topk
    if inputs.page_table is not None:
        select = functools.partial(
            deep_select.topk_page_transform, page_table=inputs.page_table, page_size=PAGE_SIZE
        )
    options = {"sorted_index": ordered, "idx_oob_fill_value": -1, "output_idx": inputs.out}

    def call() -> Tensor:
        select(inputs.scores, case.k, end=inputs.lengths, **options)
        return inputs.out

    return call


def vllm(case: Case, inputs: Inputs) -> Call:
    """Call vLLM's default kernels directly, since its own dispatcher needs a running engine."""
    import vllm._C_stable_libtorch  # noqa: F401  (registers torch.ops._C)

    scores, lengths, out = inputs.scores, inputs.lengths, inputs.out
    if case.paged:
        raise UnsupportedError
    if case.batch.is_prefill:
        if case.dtype != torch.float32:
            raise UnsupportedError
        kernel = torch.ops._C.top_k_per_row_prefill
        starts = torch.zeros_like(lengths)
        arguments = (scores, starts, lengths, out, case.rows, *scores.stride(), case.k)
    else:
        if case.k not in (512, 1024, 2048):
            raise UnsupportedError
        aligned = scores.stride(0) * scores.element_size() % 16 == 0
        cooperative = case.rows <= 64 and aligned
        kernel = torch.ops._C.cooperative_topk if cooperative else torch.ops._C.persistent_topk
        workspace = torch.zeros(2**20, dtype=torch.uint8, device=scores.device)
        arguments = (scores, lengths, out, workspace, case.k, case.length)

    def call() -> Tensor:
        kernel(*arguments)
        return out

    return call


def cudnn(case: Case, inputs: Inputs) -> Call:
    """cuDNN returns ascending indices, with ties to the smaller. Each call allocates scratch."""
    from cudnn.deepseek_sparse_attention import indexer_top_k_wrapper as select

    if case.k > 2048 or case.paged:
        raise UnsupportedError
    options = {"return_val": False, "tie_break": 1, "deterministic": True}
    return lambda: select(inputs.scores, inputs.lengths, case.k, **options)["indices"]


CONTENDERS: dict[str, Callable[[Case, Inputs], Call]] = {
    OURS: native,
    FLOOR: read_floor,
    V2: functools.partial(sglang_v2, repeatable=False),
    "SGLang v2, mode 2": functools.partial(sglang_v2, repeatable=True),
    "FlashInfer": functools.partial(flashinfer, repeatable=False),
    "FlashInfer, deterministic": functools.partial(flashinfer, repeatable=True),
    "DeepSelect": functools.partial(deep_select, ordered=False),
    "DeepSelect, sorted": functools.partial(deep_select, ordered=True),
    "vLLM": vllm,
    "cuDNN, deterministic": cudnn,
    "sgl-kernel": sgl_kernel,
    "torch.topk": torch_topk,
}
