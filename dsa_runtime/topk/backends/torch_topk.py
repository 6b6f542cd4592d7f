"""`torch.topk` over the masked row, as trainers call it: best first, and its choice among ties."""

import torch
from torch import Tensor

from dsa_runtime.config.capabilities import Capabilities
from dsa_runtime.topk.library import LibraryBackend, LibraryCall


class TorchBackend(LibraryBackend):
    name = "torch"
    capabilities = Capabilities(exact=True, repeats=True)

    def positions(self, windows: LibraryCall) -> Tensor:
        scores, lengths, k = windows.scores, windows.lengths, windows.k
        inside = windows.between(0, lengths)
        values, columns = scores.masked_fill(~inside, -torch.inf).topk(min(k, scores.shape[1]))
        unused = torch.arange(columns.shape[1], device=scores.device) >= lengths[:, None]
        # A real -inf ties with the mask, so topk may pick a column outside the window. Such a row
        # takes its window's first -inf scores instead. On a GPU, testing for that would stall.
        strayed = (~inside.gather(1, columns) & ~unused).any(1, keepdim=True)
        if scores.is_cuda or strayed.any():
            lowest = values == -torch.inf
            seen = (inside & (scores == -torch.inf)).cumsum(1, dtype=torch.int32)
            replacements = torch.searchsorted(seen, lowest.cumsum(1, dtype=torch.int32))
            columns = torch.where(strayed & lowest, replacements, columns)
        positions = (columns - windows.starts_or_zeros()[:, None]).masked_fill_(unused, -1)
        return torch.nn.functional.pad(positions, (0, k - positions.shape[1]), value=-1)
