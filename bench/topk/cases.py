"""The shapes that are timed, and their inputs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.distributions import DISTRIBUTIONS, HARD, SHAPED

K, M = 1024, 1024 * 1024
PAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    group: str
    rows: int
    length: int
    lengths: str = "equal"
    """"equal", "causal" (the last `rows` tokens of a prompt) or "mixed" (log-uniform from 2K)."""
    buffer: int | None = None
    k: int = 2048
    dtype: torch.dtype = torch.float32
    paged: bool = False
    distribution: str = "normal"

    @property
    def name(self) -> str:
        size = f"{self.length // M}M" if self.length >= M else f"{self.length // K}K"
        shape = f"{self.rows:,} x {'mixed' if self.lengths == 'mixed' else size}"
        return shape if self.distribution == "normal" else f"{shape}, {self.distribution}"


@dataclass(frozen=True)
class Inputs:
    """One call's tensors. Scores outside the windows are -inf, for peers that take no lengths."""

    scores: Tensor
    lengths: Tensor
    page_table: Tensor | None
    out: Tensor


def all_cases() -> list[Case]:
    sizes = (8 * K, 32 * K, 128 * K)
    decode = [Case("decode", rows, size) for rows in (1, 16, 64, 256) for size in sizes]
    decode += [Case("decode", 1, M), Case("decode", 16, M), Case("decode", 64, 128 * K, "mixed")]
    prefill = [Case("prefill", 4096, size, "causal") for size in sizes]
    few = [Case("", 16, 32 * K), Case("", 64, 128 * K), Case("", 4096, 32 * K, "causal")]
    return [
        *decode,
        *prefill,
        *(replace(case, group="decode in a 1M buffer", buffer=M) for case in decode),
        *(Case("hard", 16, 128 * K, distribution=name) for name in HARD),
        *(replace(case, group="k = 512", k=512) for case in few),
        *(replace(case, group="bf16", dtype=torch.bfloat16) for case in few),
        *(replace(case, group="PAGED", paged=True) for case in few[:2]),
        *(Case("shaped", rows, 128 * K, distribution=d) for d in SHAPED for rows in (16, 256)),
    ]


def make_inputs(case: Case) -> list[Inputs]:
    """The inputs that one graph rotates over: eight, or two of the largest."""
    torch.manual_seed(0)
    count = 2 if case.rows * case.length >= 128 * M else 8
    lengths = _lengths(case).int().cuda()
    return [_inputs(case, lengths) for _ in range(count)]


def _lengths(case: Case) -> Tensor:
    if case.lengths == "causal":
        return torch.arange(case.length - case.rows, case.length) + 1
    if case.lengths == "mixed":
        return 2 * K * (case.length / (2 * K)) ** torch.rand(case.rows)
    return torch.full((case.rows,), case.length)


def _inputs(case: Case, lengths: Tensor) -> Inputs:
    width = case.buffer or case.length
    values = DISTRIBUTIONS[case.distribution](torch.randn(case.rows, case.length, device="cuda"))
    values.masked_fill_(torch.arange(case.length, device="cuda") >= lengths[:, None], -torch.inf)
    scores = torch.full((case.rows, width), -torch.inf, dtype=case.dtype, device="cuda")
    scores[:, : case.length] = values
    table = None
    if case.paged:
        pages = torch.randperm(case.rows * width // PAGE_SIZE, dtype=torch.int32, device="cuda")
        table = pages.view(case.rows, -1)
    out = torch.empty(case.rows, case.k, dtype=torch.int32, device="cuda")
    return Inputs(scores, lengths, table, out)
