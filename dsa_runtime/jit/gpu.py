"""`Gpu` holds the device properties that launchers use; `call_driver` checks a driver call."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dsa_runtime.config.settings import KernelConfig
from dsa_runtime.errors import KernelError, UnavailableError
from dsa_runtime.jit.compiler import target_for
from dsa_runtime.jit.libraries import import_driver

_PORTABLE_SHARED_BYTES = 48 * 1024  # the shared memory that every GPU gives a block


@dataclass(frozen=True)
class Gpu:
    index: int
    arch: str
    """The architecture that kernels are compiled for, such as "sm_90"."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may have."""
    hopper: bool
    """Whether kernels use thread-block clusters and programmatic dependent launch (sm_90 on)."""
    cache_dir: Path
    context: int
    """The device's primary context, which torch uses too."""

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        """Make this GPU's context current. The thread may be on another GPU, or on none yet."""
        call_driver("cuCtxPushCurrent", import_driver().CUcontext(self.context))
        try:
            yield
        finally:
            call_driver("cuCtxPopCurrent")


@functools.cache
def describe_gpu(index: int, config: KernelConfig) -> Gpu:
    properties = torch.cuda.get_device_properties(index)
    major, minor = properties.major, properties.minor
    if major < 8:
        raise UnavailableError(
            f"the CUDA kernels need sm_80 or later; {properties.name} is sm_{major}{minor}"
        )
    device, attributes = call_driver("cuDeviceGet", index), import_driver().CUdevice_attribute
    most = attributes.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    shared_bytes = call_driver("cuDeviceGetAttribute", most, device)
    return Gpu(
        index=index,
        arch=target_for(major, minor),
        multiprocessors=properties.multi_processor_count,
        shared_bytes=_PORTABLE_SHARED_BYTES if config.portable else shared_bytes,
        hopper=major >= 9 and not config.portable,
        cache_dir=config.cache_dir,
        context=int(call_driver("cuDevicePrimaryCtxRetain", device)),
    )


def call_driver(name: str, *arguments: Any) -> Any:
    """Call a CUDA driver function and return its result, if any. A failure raises `KernelError`."""
    status, *results = getattr(import_driver(), name)(*arguments)
    if status:
        raise KernelError(f"{name} failed with {status.name}")
    return results[0] if results else None
