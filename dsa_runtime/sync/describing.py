"""Describes a call's tensors for `check_calls`, which compares the ranks' descriptions.

These functions read values, so on a GPU they wait for the stream.
"""

import hashlib

import torch
from torch import Tensor

from dsa_runtime.topk.request import IndexMap


def describe_values(name: str, values: Tensor) -> str:
    digest = hashlib.sha256(values.long().cpu().contiguous().numpy().data).hexdigest()[:8]
    return f"{name} of digest {digest}"


def describe_lengths(lengths: Tensor) -> str:
    lengths = lengths.long().clamp(min=0)
    return describe_values(f"{int(lengths.sum())} tokens in lengths", lengths)


def describe_sent_indices(mapping: IndexMap, lengths: Tensor) -> str:
    """Say what the ranks exchange under `shared_page_table`: positions, or what they map to.

    Only the entries of a page table that lie inside a window count.
    """
    table, page_size, table_rows, offsets = mapping
    if offsets is not None:
        return describe_values("offsets", offsets)
    if table is None:
        return "positions"
    lengths = mapping.cut(lengths.long())
    rows = torch.arange(len(lengths), device=table.device) if table_rows is None else table_rows
    inside = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    pages = table[rows[lengths > 0]][inside[lengths > 0]]
    return describe_values(f"slots in pages of {page_size}, in a page table", pages)
