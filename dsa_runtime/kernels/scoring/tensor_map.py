"""Describes a key cache to Hopper's bulk copy engine."""

import ctypes
import functools

from dsa_runtime.errors import KernelError
from dsa_runtime.jit.loader import Kernel, libcuda

_ROW_BYTES, _PAGE_ROWS = 128, 66  # 64 keys, then two rows of scales
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64
# From cuda.h: the data type, interleave, swizzle, L2 promotion and fill of a CUtensorMap.
_UINT8, _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_256, _FILL_ZEROS = 0, 0, 3, 3, 0


@functools.lru_cache(maxsize=1024)
def page_map(kernel: Kernel, address: int, pages: int, page_stride: int) -> bytes:
    """A CUtensorMap whose box is one whole page, swizzled as the tensor cores read it.

    A page number outside the cache reads as zeros.
    """
    buffer = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    start = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % _MAP_ALIGNMENT
    with kernel.own_context():
        status = libcuda().cuTensorMapEncodeTiled(
            ctypes.c_void_p(start),
            _UINT8,
            3,
            ctypes.c_void_p(address),
            (ctypes.c_uint64 * 3)(_ROW_BYTES, _PAGE_ROWS, pages),
            (ctypes.c_uint64 * 2)(_ROW_BYTES, page_stride),
            (ctypes.c_uint32 * 3)(_ROW_BYTES, _PAGE_ROWS, 1),
            (ctypes.c_uint32 * 3)(1, 1, 1),
            _NOT_INTERLEAVED,
            _SWIZZLE_128,
            _PROMOTE_256,
            _FILL_ZEROS,
        )
    if status:
        raise KernelError(
            f"the driver refused (error {status}) to describe a cache of {pages} pages "
            f"at {address:#x} with a stride of {page_stride}"
        )
    return ctypes.string_at(start, _MAP_BYTES)
