"""Our own backend: the CUDA kernel on a GPU, NumPy on the CPU, the same bytes."""

from collections.abc import Callable

import torch
from torch import Tensor

from dsa_runtime.jit.cupy_import import import_cupy
from dsa_runtime.kernels.topk.launcher import TopkLauncher
from dsa_runtime.settings.capabilities import Capabilities
from dsa_runtime.settings.config import RuntimeConfig
from dsa_runtime.settings.limits import TIE_BREAKS
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.cpu import select_positions
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import Selection


class NativeBackend(Backend):
    name = "native"
    capabilities = Capabilities(
        tie_breaks=TIE_BREAKS, fused=True, exact=True, repeats=True, batch_invariant=True
    )

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._launch = TopkLauncher(config.kernels)
        if type(self).select is NativeBackend.select:  # a subclass's own must not be passed over
            self._specialised = {}

    def prepare(self, device: torch.device) -> None:
        if device.type == "cuda":
            import_cupy()

    def select(self, request: Selection, out: Tensor) -> None:
        if out.is_cuda:
            self._launch(request, out)
        else:
            select_positions(request, out)
            map_positions(out, request.mapping, self.config.kernels)

    def _specialise(self, request: Selection, out: Tensor) -> Callable[[Selection, Tensor], None]:
        return self._launch.specialise(request, out)
