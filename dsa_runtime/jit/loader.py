"""Loads a compiled kernel through CuPy, and launches it on torch's current stream.

Launches go to the driver's `cuLaunchKernelEx`, because CuPy's own launch cannot pass a cluster
size or allow the overlap with the kernel before.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dsa_runtime.errors import KernelError, UnavailableError
from dsa_runtime.jit.compiler import build_cubin
from dsa_runtime.jit.cupy_import import import_cupy
from dsa_runtime.settings.config import KernelConfig

_PORTABLE_SHARED_BYTES = 48 * 1024
# From cuda.h: CUfunction_attribute, CUlaunchAttributeID, CUlaunchAttribute and CUlaunchConfig.
_STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES, _ALLOW_LARGE_CLUSTERS = 1, 8, 14
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6
_ATTRIBUTE = struct.Struct("I4x3I52x")
_CONFIG = struct.Struct("7IPPI4x")


@dataclass(frozen=True)
class Gpu:
    """What the launchers need to know of a device."""

    index: int
    arch: str
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may have."""
    hopper: bool
    """Has thread-block clusters and programmatic dependent launch."""
    cache_dir: Path


@functools.cache
def describe_gpu(index: int, config: KernelConfig) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    arch = f"sm_{properties.major}{properties.minor}"
    if properties.major < 8:
        raise UnavailableError(f"the CUDA kernels need sm_80 or later; {properties.name} is {arch}")
    shared_bytes = import_cupy().cuda.Device(index).attributes["MaxSharedMemoryPerBlockOptin"]
    return Gpu(
        index=index,
        arch=arch,
        multiprocessors=properties.multi_processor_count,
        shared_bytes=_PORTABLE_SHARED_BYTES if config.portable else shared_bytes,
        hopper=properties.major >= 9 and not config.portable,
        cache_dir=config.cache_dir,
    )


@functools.cache
def libcuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


class Kernel:
    """An `extern "C"` kernel that takes one struct, loaded on one device.

    `DSA_HOPPER` is defined for it. It must call `wait_for_previous_kernel` (device.cuh) before it
    touches global memory.
    """

    def __init__(self, gpu: Gpu, source: Path, name: str, defines: Mapping[str, int]) -> None:
        cubin = build_cubin(source, gpu.arch, {**defines, "DSA_HOPPER": gpu.hopper}, gpu.cache_dir)
        cuda = import_cupy().cuda
        self.gpu, self.name = gpu, name
        self._driver = driver = cuda.driver
        try:
            with torch.cuda.device(gpu.index):
                cuda.runtime.setDevice(gpu.index)  # also gives a new thread its context
                self._context = driver.ctxGetCurrent()
                function = driver.moduleGetFunction(driver.moduleLoadData(cubin), name)
                static_bytes = driver.funcGetAttribute(_STATIC_SHARED_BYTES, function)
                self.spare_shared_bytes: int = gpu.shared_bytes - static_bytes
                driver.funcSetAttribute(
                    function, _MAX_DYNAMIC_SHARED_BYTES, self.spare_shared_bytes
                )
                if gpu.hopper:
                    driver.funcSetAttribute(function, _ALLOW_LARGE_CLUSTERS, 1)
        except driver.CUDADriverError as error:
            raise KernelError(f"{name} failed to load on cuda:{gpu.index}: {error}") from error
        self._function = ctypes.c_void_p(function)
        self._launch = libcuda().cuLaunchKernelEx

    def launch(
        self, arguments: bytes, blocks: int, threads: int, cluster: int = 1, shared_bytes: int = 0
    ) -> None:
        """Queue the kernel. `arguments` is the packed struct."""
        if self._driver.ctxGetCurrent() != self._context:
            with self.own_context():
                return self.launch(arguments, blocks, threads, cluster, shared_bytes)
        stream = torch._C._cuda_getCurrentRawStream(self.gpu.index)
        _, address, count = _attributes(self.gpu.hopper, cluster)
        config = _CONFIG.pack(blocks, 1, 1, threads, 1, 1, shared_bytes, stream, address, count)
        pointers = ctypes.byref(ctypes.c_char_p(arguments))
        if status := self._launch(config, self._function, pointers, None):
            raise self._failure(status)

    def resident_clusters(self, threads: int, cluster: int, shared_bytes: int) -> int:
        """How many clusters of this shape the device runs at once; 0 if it can run none."""
        _, address, count = _attributes(False, cluster)
        config = _CONFIG.pack(cluster, 1, 1, threads, 1, 1, shared_bytes, 0, address, count)
        clusters = ctypes.c_int()
        with self.own_context():
            status = libcuda().cuOccupancyMaxActiveClusters(
                ctypes.byref(clusters), self._function, config
            )
        if status not in (0, 912):  # CUDA_ERROR_INVALID_CLUSTER_SIZE leaves the count at 0
            raise self._failure(status)
        return clusters.value

    @contextlib.contextmanager
    def own_context(self) -> Iterator[None]:
        previous = self._driver.ctxGetCurrent()
        self._driver.ctxSetCurrent(self._context)
        try:
            yield
        finally:
            if previous:
                self._driver.ctxSetCurrent(previous)

    def _failure(self, status: int) -> KernelError:
        cause = self._driver.CUDADriverError(status)
        return KernelError(f"{self.name} failed to launch on cuda:{self.gpu.index}: {cause}")


@functools.cache
def _attributes(overlap: bool, cluster: int) -> tuple[object, int, int]:
    """A launch's attributes: the buffer, which the cache keeps alive, its address and count."""
    attributes = [_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0)] if overlap else []
    if cluster > 1:
        attributes.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1))
    buffer = ctypes.create_string_buffer(b"".join(attributes))
    return buffer, ctypes.addressof(buffer), len(attributes)
