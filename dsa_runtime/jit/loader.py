"""Compiles a kernel and loads it on a GPU. A process loads each variant only once."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.errors import KernelError
from dsa_runtime.jit.compiler import build_cubin
from dsa_runtime.jit.gpu import Gpu, call_driver
from dsa_runtime.jit.libraries import import_driver
from dsa_runtime.jit.structs import Struct, checks_for, read_source, read_struct


class Grid(NamedTuple):
    """The size of a launch."""

    blocks: int
    threads: int
    cluster: int = 1
    """Blocks in a thread-block cluster."""
    shared_bytes: int = 0
    """Dynamic shared memory for each block."""

    def describe(self, overlap: bool) -> Any:
        """Return a `CUlaunchConfig`. `overlap` asks for programmatic dependent launch."""
        driver = import_driver()
        kinds, attributes = driver.CUlaunchAttributeID, []
        if overlap:
            attributes.append(early := driver.CUlaunchAttribute())
            early.id = kinds.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
        if self.cluster > 1:
            attributes.append(clustered := driver.CUlaunchAttribute())
            clustered.id = kinds.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            size = clustered.value.clusterDim
            size.x, size.y, size.z = self.cluster, 1, 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes = self.shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


@dataclass(frozen=True)
class KernelSource:
    """An `extern "C"` kernel called `name`, which takes one struct of `arguments`.

    The macro `DSA_HOPPER` is defined when the kernel is loaded. If that macro is 1, the kernel may
    start while the previous kernel still runs. It must then execute `griddepcontrol.wait` before
    it writes global memory, or trusts what it reads there.
    """

    path: Path
    name: str
    include_dir: Path

    @functools.cached_property
    def arguments(self) -> type[Struct]:
        """The kernel's parameter, as its source declares it."""
        source = read_source(self.path, self.include_dir)
        found = re.search(rf"\b{self.name}\(\s*const __grid_constant__ (\w+) \w+\)", source)
        if found is None:
            raise KernelError(f"{self.name} must take one `const __grid_constant__` struct")
        return read_struct(source, found[1])

    def compile(self, arch: str, defines: Mapping[str, int], cache_dir: Path) -> bytes:
        checks = "\n".join(dict.fromkeys(checks_for(self.arguments)))
        return build_cubin(self.path, arch, defines, cache_dir, [self.include_dir], checks)

    def build(self, gpu: Gpu, defines: Mapping[str, int]) -> "Build":
        return Build(self, gpu, tuple(defines.items()))

    def load(self, gpu: Gpu, defines: Mapping[str, int]) -> "Kernel":
        return self.build(gpu, defines).load()


class Build(NamedTuple):
    """One variant of a kernel, for one GPU. Naming it compiles nothing."""

    source: KernelSource
    gpu: Gpu
    defines: tuple[tuple[str, int], ...]

    def load(self) -> "Kernel":
        """Compile the kernel, or take it from the cache. A process loads each one once."""
        return _load(*self)


@dataclass(frozen=True)
class Kernel:
    """A kernel that is loaded on one GPU."""

    source: KernelSource
    gpu: Gpu
    function: Any
    spare_shared_bytes: int
    """The most dynamic shared memory that a block of this kernel can have."""

    def resident_clusters(self, threads: int, cluster: int, shared_bytes: int) -> int:
        """How many clusters of this shape the device runs at once; 0 if it can run none."""
        driver = import_driver()
        config = Grid(cluster, threads, cluster, shared_bytes).describe(overlap=False)
        with self.gpu.made_current():
            status, clusters = driver.cuOccupancyMaxActiveClusters(self.function, config)
        if status and status != driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
            raise self.failure(status)
        return 0 if status else int(clusters)

    def failure(self, status: Any) -> KernelError:
        where = f"cuda:{self.gpu.index}"
        return KernelError(f"{self.source.name} failed to launch on {where}: {status.name}")


@functools.cache
def _load(source: KernelSource, gpu: Gpu, defines: tuple[tuple[str, int], ...]) -> Kernel:
    cubin = source.compile(gpu.arch, {**dict(defines), "DSA_HOPPER": gpu.hopper}, gpu.cache_dir)
    attributes = import_driver().CUfunction_attribute
    try:
        with gpu.made_current():
            module = call_driver("cuModuleLoadData", cubin)
            function = call_driver("cuModuleGetFunction", module, source.name.encode())
            static = attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
            spare = gpu.shared_bytes - call_driver("cuFuncGetAttribute", static, function)
            allow = functools.partial(call_driver, "cuFuncSetAttribute", function)
            allow(attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spare)
            if gpu.hopper:
                allow(attributes.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
    except KernelError as error:
        raise KernelError(f"{source.name} failed to load on cuda:{gpu.index}: {error}") from None
    return Kernel(source, gpu, function, spare)
