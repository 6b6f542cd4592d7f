"""Packs tensors into the structs of mapping.cuh."""

import struct

from torch import Tensor

_INDICES = struct.Struct("Pqi4x")
_OUT = struct.Struct("Pqq")
_PAGES = struct.Struct("q4i")
_NO_INDICES = _INDICES.pack(0, 0, 0)
_NO_PAGES = _PAGES.pack(0, 0, 0, 0, 0)
_INT32_MAX = 2**31 - 1

MappingFields = tuple[Tensor | None, int, Tensor | None, Tensor | None]
"""page_table, page_size, table_rows and offsets."""


def pack_indices(values: Tensor | None) -> bytes:
    """An `Indices`."""
    if values is None:
        return _NO_INDICES
    size = values.element_size()
    return _INDICES.pack(values.data_ptr(), values.stride()[0] * size, size == 8)


def pack_destination(out: Tensor, mapping: MappingFields) -> bytes:
    """A `Destination`."""
    table, page_size, table_rows, offsets = mapping
    head = _OUT.pack(out.data_ptr(), *out.stride())
    if table is None:
        return head + _NO_INDICES + _NO_INDICES + pack_indices(offsets) + _NO_PAGES
    tables, pages = table.shape
    shift = page_size.bit_length() - 1 if page_size.bit_count() == 1 else -1
    reach = min(pages * page_size, _INT32_MAX)
    geometry = _PAGES.pack(
        table.stride()[1] * table.element_size(), tables, reach, page_size, shift
    )
    # An empty table has no address, which would read as no table. Any will do: none is read.
    packed_table = pack_indices(table if tables and pages else out)
    return head + packed_table + pack_indices(table_rows) + _NO_INDICES + geometry
