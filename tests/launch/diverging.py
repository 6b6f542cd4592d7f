"""A backend that claims to repeat its bytes, and on rank 1 breaks ties the other way."""

import torch.distributed as dist

from dsa_runtime import register_backend, select_topk
from dsa_runtime.config.capabilities import Capabilities


def _select(scores, lengths, k, row_starts):
    return select_topk(scores, lengths, k, row_starts, "large" if dist.get_rank() == 1 else "small")


register_backend("diverging", _select, Capabilities(exact=True, repeats=True))
