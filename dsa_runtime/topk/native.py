"""Our own backend: the CUDA kernel on a GPU, vectorised torch on the CPU, the same bytes."""

from torch import Tensor

from dsa_runtime.config import RuntimeConfig
from dsa_runtime.kernels.topk import TopkLauncher
from dsa_runtime.topk.base import Backend
from dsa_runtime.topk.cpu import select_positions
from dsa_runtime.topk.mapping import map_positions
from dsa_runtime.topk.request import Selection


class NativeBackend(Backend):
    name = "native"

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__(config)
        self._launch = TopkLauncher(config.kernels)

    def select(self, request: Selection, out: Tensor) -> None:
        if out.is_cuda:
            self._launch(request, out)
        else:
            select_positions(request, out)
            map_positions(out, request.mapping, self.config.kernels)
