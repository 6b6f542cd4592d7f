"""Describes a key cache to Hopper's bulk copy engine."""

import ctypes

from dsa_runtime.jit.gpu import Gpu, call_driver
from dsa_runtime.jit.libraries import import_driver
from dsa_runtime.jit.structs import Struct, c_struct
from dsa_runtime.kernels.common.pages import PageLayout

_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
TensorMap = c_struct("TensorMap", opaque=ctypes.c_ubyte * _MAP_BYTES)


def page_map(gpu: Gpu, layout: PageLayout, address: int, pages: int, page_stride: int) -> Struct:
    """A `CUtensorMap` whose box is one whole page, swizzled as the tensor cores read it.

    A row of the box is one key; the scales fill the last rows. A page number outside the cache
    reads as zeros.
    """
    driver, width = import_driver(), layout.key_bytes
    height = layout.page_bytes // width
    with gpu.made_current():
        described = call_driver(
            "cuTensorMapEncodeTiled",
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            3,
            address,
            [*map(driver.cuuint64_t, (width, height, pages))],
            [*map(driver.cuuint64_t, (width, page_stride))],
            [*map(driver.cuuint32_t, (width, height, 1))],
            [*map(driver.cuuint32_t, (1, 1, 1))],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return TensorMap.from_buffer_copy(ctypes.string_at(described.getPtr(), _MAP_BYTES))
