"""`PartialScoring`: makes a transformers indexer score only some of its query rows.

An indexer multiplies its queries and keys into `[batch, queries, heads, keys]`, applies a ReLU and
weights, and adds up the heads. That tensor is nearly all of its time and memory, and a replayed row
has no use for it. We compute it for the wanted rows alone, and give the other rows scores of 0.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTWISE = (torch.nn.functional.relu, Tensor.relu, Tensor.mul, Tensor.div)


class PartialScoring(TorchFunctionMode):
    """`wanted` is bool `[batch, queries]`, on the CPU.

    A compact tensor has the shape `[wanted rows, ...]` in place of `[batch, queries, ...]`. An
    operation that is not known here gets it filled up to its whole shape, which is only slower.
    """

    def __init__(self, wanted: Tensor) -> None:
        super().__init__()
        self._wanted = wanted
        self._compact: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, wanted = kwargs or {}, self._wanted
        if not self._compact:
            if func is torch.matmul and not kwargs and self._are_queries_and_keys(*args):
                queries, keys = args
                parts = [queries[entry][own] @ keys[entry, 0] for entry, own in enumerate(wanted)]
                return self._keep(torch.cat(parts))
            return func(*args, **kwargs)
        first, others = (args or [None])[0], args[1:]
        if self._is_compact(first):
            tensors = [each for each in others if isinstance(each, Tensor)]
            if func in _ELEMENTWISE and not tensors:
                return self._keep(func(*args, **kwargs))
            if func is Tensor.mul and tensors and self._has_rows(tensors[0]):
                return self._keep(first * tensors[0][wanted])  # the heads' weights
            if func is Tensor.sum and not others and kwargs in ({"dim": 2}, {"dim": -2}):
                return self._whole(first.sum(dim=-2))
        elif (
            func is torch.matmul
            and others
            and self._is_compact(others[0])
            and self._has_rows(first)
        ):
            return self._whole(first[wanted] @ others[0])  # the heads' weights
        named = {name: self._filled(each) for name, each in kwargs.items()}
        return func(*map(self._filled, args), **named)

    def _are_queries_and_keys(self, queries: Tensor, keys: Tensor) -> bool:
        is_shared = keys.dim() == 4 and keys.shape[:2] == (len(self._wanted), 1)
        return self._has_rows(queries) and is_shared

    def _has_rows(self, tensor: Tensor) -> bool:
        return tensor.dim() == 4 and tensor.shape[:2] == self._wanted.shape

    def _is_compact(self, value: object) -> bool:
        return any(value is each for each in self._compact)

    def _keep(self, compact: Tensor) -> Tensor:
        self._compact.append(compact)
        return compact

    def _filled(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._filled, value))
        return self._whole(value) if self._is_compact(value) else value

    def _whole(self, compact: Tensor) -> Tensor:
        whole = compact.new_zeros(*self._wanted.shape, *compact.shape[1:])
        whole[self._wanted] = compact
        return whole
