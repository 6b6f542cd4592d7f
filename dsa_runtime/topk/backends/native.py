"""Our own backend: the CUDA kernel on a GPU, NumPy on the CPU, the same bytes."""

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.config.limits import TIE_BREAKS
from dsa_runtime.config.settings import KernelConfig, RuntimeConfig
from dsa_runtime.jit.launch import Launch
from dsa_runtime.jit.libraries import import_driver, import_nvrtc
from dsa_runtime.kernels.topk.launcher import TopkSettings, launch_topk
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.cpu import select_positions
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.memo import CallMemo
from dsa_runtime.topk.request import OUT_PLACE, UNMAPPED, Selection


class NativeBackend(Backend):
    name = "native"
    capabilities = Capabilities(
        tie_breaks=TIE_BREAKS, fused=True, exact=True, repeats=True, batch_invariant=True
    )
    takes_short_windows_unread = True

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        # A subclass with its own `select` must be called, so it gets no prepared launches.
        if type(self).select is NativeBackend.select:
            self.memo = CallMemo(OUT_PLACE)

    def prepare(self, device: torch.device) -> None:
        if device.type == "cuda":
            import_nvrtc()
            import_driver()

    def select(self, request: Selection, out: Tensor) -> None:
        if out.is_cuda:
            launch_topk(request.tensors(out), kernel_settings(request, self.config.kernels))
        else:
            select_positions(request, out)
            map_positions(out, request.mapping, self.config.kernels)

    def prepare_launch(self, request: Selection, out: Tensor) -> Launch:
        return launch_topk.prepared(
            request.tensors(out), kernel_settings(request, self.config.kernels)
        )


def kernel_settings(request: Selection, config: KernelConfig) -> TopkSettings:
    return TopkSettings(
        k=request.k,
        prefer_large=request.tie_break == "large",
        keep_first=request.keep_first,
        keep_last=request.keep_last,
        page_size=request.bounds.page_size,
        maps=request.mapped_later is UNMAPPED,
        config=config,
    )
