"""The shapes that are timed, and their inputs."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.batches import CONTEXT, K, M, Sequences, prefill_chunks, traffic
from bench.distributions import DISTRIBUTIONS, HARD, MEANS, SHAPED, TEXT

PAGE_SIZE = 64


@dataclass(frozen=True)
class Case:
    group: str
    batch: Sequences
    buffer: int | None = None
    """The width of the score tensor, if it is wider than the longest row."""
    k: int = 2048
    dtype: torch.dtype = torch.float32
    paged: bool = False
    distribution: str = "normal"

    @property
    def rows(self) -> int:
        return self.batch.rows

    @property
    def length(self) -> int:
        return self.batch.length

    @property
    def name(self) -> str:
        shape = self.batch.name
        return shape if self.distribution == "normal" else f"{shape}, {self.distribution}"


@dataclass(frozen=True)
class Inputs:
    """One call's tensors. Scores outside the windows are -inf, for peers that take no lengths."""

    scores: Tensor
    lengths: Tensor
    page_table: Tensor | None
    out: Tensor


ENGINE_GROUPS = {
    f"engine batches, k = {k}, {name}": {"k": k, "dtype": dtype}
    for k in (2048, 512)
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16))
}


def all_cases(seed: int = 0) -> list[Case]:
    sizes = (8 * K, 32 * K, 128 * K)
    batches = [Sequences(rows, size) for rows in (1, 16, 64, 256) for size in sizes]
    batches += [Sequences(1, M), Sequences(16, M), Sequences(64, 128 * K, mixed=True)]
    few = [Sequences(16, 32 * K), Sequences(64, 128 * K), Sequences(1, 32 * K, 4096)]
    return [
        *(Case("traffic", batch, buffer=CONTEXT, paged=True) for batch in traffic(seed)),
        *(Case("prefill chunks", batch) for batch in prefill_chunks()),
        *(Case("decode", batch) for batch in batches),
        *(Case("prefill", Sequences(1, size, 4096)) for size in sizes),
        *(Case("decode in a 1M buffer", batch, buffer=M) for batch in batches),
        *(
            replace(case, group=group, **options)
            for group, options in ENGINE_GROUPS.items()
            for case in _engine_batches()
        ),
        *(Case("hard", Sequences(16, 128 * K), distribution=name) for name in HARD),
        *(replace(case, distribution=name) for name in MEANS for case in _for_other_means(seed)),
        *(Case("k = 512", batch, k=512) for batch in few),
        *(Case("bf16", batch, dtype=torch.bfloat16) for batch in few),
        *(Case("PAGED", batch, paged=True) for batch in few[:2]),
        *(
            Case("shaped", Sequences(rows, 128 * K), distribution=name)
            for name in SHAPED
            for rows in (16, 256)
        ),
    ]


def _for_other_means(seed: int) -> list[Case]:
    even = [Sequences(1, 8 * K), Sequences(1, 128 * K), Sequences(256, 32 * K)]
    even += [Sequences(1, size * K, 4096) for size in (8, 32)]
    return [
        *(Case("other means", batch, buffer=CONTEXT, paged=True) for batch in traffic(seed)[1::3]),
        *(Case("other means", batch) for batch in even),
    ]


def _engine_batches() -> list[Case]:
    """Batches as engines send them: skewed, few and long, with draft rows, or text-like."""
    wide = [
        Sequences(2, 512 * K, among=(126, 6 * K)),
        Sequences(2, 160 * K, among=(254, 6 * K)),
        Sequences(1, M, among=(47, 12 * K)),
        Sequences(3, 256 * K, 4, among=(93, 6 * K)),
        Sequences(2, 3000),
        Sequences(2, 160 * K),
        Sequences(4, 256 * K),
        Sequences(8, 512 * K),
        Sequences(3, 700 * K),
        Sequences(1, 128 * K, 4),
    ]
    text = Sequences(6, 120 * K), Sequences(8, 160 * K), Sequences(64, 64 * K)
    return [
        *(Case("", batch, buffer=M) for batch in wide),
        *(Case("", batch, buffer=M, distribution=name) for name in TEXT for batch in text),
        *(Case("", Sequences(1, size * K, 8192)) for size in (12, 16)),
    ]


def make_inputs(case: Case) -> list[Inputs]:
    """Return the inputs of one graph's calls: eight sets, or two for the largest cases."""
    torch.manual_seed(0)
    count = 2 if case.rows * case.length >= 128 * M else 8
    lengths = case.batch.row_lengths().cuda()
    return [_inputs(case, lengths) for _ in range(count)]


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
