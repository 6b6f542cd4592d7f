"""The calls that SGLang's indexer makes, each with the reference's answer."""

from types import SimpleNamespace

import torch

from dsa_runtime.reference import reference_topk
from tests.selection_checks import ints, seeded
from tests.topk.backend_checks import on, tie_free

STEPS = [
    *("decode-paged", "short-prefill-paged", "prefill-paged", "prefill-ragged"),
    *("chunk-paged", "some-requests-paged"),
]
PAGE = 64


def step(name, k, device="cpu"):
    """`topk_transform`'s keywords, with the method by name, and what it should return."""
    contexts = ints(k, 9, k - 5) if name.startswith("short") else ints(3 * k + 4, 9, 2 * k + 3)
    new = ints(1, 1, 1) if name.startswith("decode") else ints(3, 2, 4)
    owners = torch.arange(3, dtype=torch.int32).repeat_interleave(new)
    cu_q, cu_k = (torch.cat([ints(0), each.cumsum(0).int()]) for each in (new, contexts))
    lengths = (contexts - cu_q[1:])[owners] + torch.arange(1, len(owners) + 1, dtype=torch.int32)
    pages = -(-int(contexts.max()) // PAGE)
    table = torch.randperm(3 * pages, generator=seeded(2)).view(3, pages).int()
    packed = not name.startswith(("decode", "short"))
    starts = cu_k[owners] if packed else None
    call = {"cu_seqlens_q_topk": cu_q, "row_starts": starts, "lengths": lengths}
    metadata = {"page_size": PAGE, "real_page_table": table, "cu_seqlens_k": cu_k}
    metadata |= {"cu_seqlens_q": cu_q, "token_to_batch_idx": owners, "prefill_cp_sharded": False}
    metadata["page_table_1"] = (table[:, :, None] * PAGE + torch.arange(PAGE)).flatten(1).int()
    if name.startswith(("chunk", "some")):
        owners, starts, lengths = owners[3:], starts[3:], lengths[3:]
        call = {"row_starts": starts, "lengths": lengths}
        if name.startswith("chunk"):
            call |= {"batch_idx_list": owners, "cu_seqlens_q_topk": torch.arange(7).int()}
        else:
            call |= {"batch_idx_list": [1, 2], "cu_seqlens_q_topk": ints(0, 2, 6)}
    logits = tie_free(len(owners), int(cu_k[-1]) if packed else pages * PAGE)
    mapping = {"page_table": table, "table_rows": owners}
    if name.endswith("ragged"):
        mapping, call["topk_indices_offset"] = {"offsets": starts}, starts
    call = on(device, {**call, "logits": logits, "topk": k})
    call["attn_metadata"] = SimpleNamespace(**on(device, metadata))
    return SimpleNamespace(
        call=call,
        method=name.rpartition("-")[2].upper(),
        positions=reference_topk(logits, lengths, k, starts),
        mapped=reference_topk(logits, lengths, k, starts, **mapping),
    )
