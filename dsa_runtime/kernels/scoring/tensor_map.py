"""Describes a key cache as a tensor map, for Hopper's TMA copies."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64

from dsa_runtime.errors import KernelError
from dsa_runtime.jit.gpu import Gpu, call_driver
from dsa_runtime.jit.libraries import import_driver
from dsa_runtime.kernels.common.pages import PageLayout

_MAP_WORDS = 16
_MAP_ALIGNMENT = 64


@functools.lru_cache(1024)
def page_map(gpu: Gpu, layout: PageLayout, address: int, pages: int, stride: int) -> Sequence[int]:
    """Return the words of a `CUtensorMap` whose box is one page, swizzled as wgmma reads it.

    A row of the box is one key; the scales fill the last rows. A page number outside the cache
    reads as zeros.
    """
    driver, width = import_driver(), layout.key_bytes
    height = layout.page_bytes // width
    # The driver needs the map on a 64-byte boundary. The wrapper in cuda-bindings keeps it inside
    # a Python object, which is aligned to only 16, so this one function is called directly.
    found = call_driver("cuGetProcAddress", b"cuTensorMapEncodeTiled", 12000, 0)
    encode = ctypes.CFUNCTYPE(ctypes.c_int)(int(found))
    room = (c_uint64 * (_MAP_WORDS + _MAP_ALIGNMENT // 8))()
    described = (c_uint64 * _MAP_WORDS).from_buffer(room, -ctypes.addressof(room) % _MAP_ALIGNMENT)
    with gpu.made_current():
        status = encode(
            ctypes.byref(described),
            int(driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8),
            3,
            ctypes.c_void_p(address),
            (c_uint64 * 3)(width, height, pages),
            (c_uint64 * 2)(width, stride),
            (c_uint32 * 3)(width, height, 1),
            (c_uint32 * 3)(1, 1, 1),
            int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
            int(driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
            int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
            int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        )
    if status:
        raise KernelError(f"cuTensorMapEncodeTiled failed with {driver.CUresult(status).name}")
    return tuple(described)
