"""The structs of mapping.cuh: index tensors, and where selected positions are written."""

from torch import Tensor

from dsa_runtime.jit.structs import Struct
from dsa_runtime.kernels.common.sources import cuda_struct

Indices = cuda_struct("common/mapping.cuh", "Indices")
Destination = cuda_struct("common/mapping.cuh", "Destination")
DESTINATION_ADDRESSES = ("to.out", "to.table.data", "to.table_rows.data", "to.offsets.data")
"""The pointers of a `Destination`, in a struct whose field for it is named `to`."""

MappingFields = tuple[Tensor | None, int, Tensor | None, Tensor | None]
"""page_table, page_size, table_rows and offsets."""
_INT32_MAX = 2**31 - 1


def describe_indices(values: Tensor | None) -> Struct:
    """Return an `Indices` without its address, which each launch fills in."""
    if values is None:
        return Indices()
    size = values.element_size()
    return Indices(stride=values.stride(0) * size, wide=size == 8)


def describe_destination(out: Tensor, mapping: MappingFields, maps: bool = True) -> Struct:
    """Return a `Destination` without its addresses, which each launch fills in.

    If `maps` is False, the page table only limits the windows, and positions are written unmapped.
    """
    table, page_size, table_rows, offsets = mapping
    to = Destination(
        row_stride=out.stride(0),
        column_stride=out.stride(1),
        table=describe_indices(table),
        table_rows=describe_indices(table_rows),
        offsets=describe_indices(offsets),
    )
    if table is not None:
        to.tables, pages = table.shape
        to.maps_pages = maps
        to.page_stride = table.stride(1) * table.element_size()
        to.reach, to.page_size = min(pages * page_size, _INT32_MAX), page_size
        to.page_shift = page_size.bit_length() - 1 if page_size.bit_count() == 1 else -1
    return to


def is_unusual(out: Tensor, mapping: MappingFields) -> bool:
    """Whether a `Destination` needs the kernel that is compiled with `DSA_ANY_ARGUMENTS`."""
    table, page_size, table_rows, offsets = mapping
    gaps = out.stride(1) != 1 or (table is not None and table.stride(1) != 1)
    return gaps or page_size.bit_count() > 1 or has_int64(table, table_rows, offsets)


def has_int64(*indices: Tensor | None) -> bool:
    return any(each is not None and each.element_size() != 4 for each in indices)
