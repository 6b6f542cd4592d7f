"""The rows of a vLLM step, as `Windows` over its block tables."""

import itertools
from typing import Any

import torch

from dsa_runtime.adapters.engines.indexers import EngineIndexers
from dsa_runtime.adapters.engines.rows import request_of_rows
from dsa_runtime.cache.windows import Windows


def decode_windows(decode: Any, rows: int, indexers: EngineIndexers) -> Windows:
    """The windows of a step's first `rows` rows. In a graph they follow vLLM's own buffers.

    `decode.seq_lens` has a row for each request, and a column for each of its draft rows.
    """
    requests = decode.decode_lens.shape[0]
    table, lengths = decode.block_table[:requests], decode.seq_lens[:requests]
    if not decode.requires_padding and lengths.numel() == rows:
        owners = indexers.owners(rows, rows // requests, table.device)
        return Windows(table, lengths.reshape(rows), owners)
    # A request with fewer rows uses the last columns of its lengths. Other rows are padding.
    ends = decode.decode_lens.cumsum(0, dtype=torch.int32)
    every_row = torch.arange(rows, dtype=torch.int32, device=table.device)
    owners = request_of_rows(ends, every_row)
    rows_after = ends[owners] - 1 - every_row
    own = lengths[owners, (lengths.shape[1] - 1 - rows_after).clamp_(0, lengths.shape[1] - 1)]
    return Windows(table, own.masked_fill_(rows_after < 0, 0), owners)


def prefill_windows(prefill: Any) -> list[tuple[slice, Windows]]:
    """Each range of prefill rows that is one call of our indexer, with its windows.

    vLLM cuts a long request into chunks that fit its scratch. We join those chunks again, because
    our indexer cuts rows to fit its own scratch, and each call may cost a collective.
    """
    found = []
    for _, same_requests in itertools.groupby(prefill.chunks, lambda chunk: chunk.req_start):
        chunks = list(same_requests)
        first = chunks[0]
        starts = torch.cat([chunk.cu_seqlen_ks for chunk in chunks])
        ends = torch.cat([chunk.cu_seqlen_ke for chunk in chunks])
        # The requests' keys are counted end to end, so a row's first key names its request.
        owners = request_of_rows(first.cu_seq_lens[1:], starts)
        windows = Windows(first.block_table, ends - starts, owners, first.max_seqlen_k)
        found.append((slice(first.token_start, chunks[-1].token_end), windows))
    return found
