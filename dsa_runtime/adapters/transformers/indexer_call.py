"""One call of a transformers indexer: reading its arguments, and taking over its `topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsa_runtime.errors import UnavailableError

_PARAMETERS = ("hidden_states", "q_resid", "position_embeddings", "attention_mask")


class IndexerCall:
    """The arguments of layer `layer`'s indexer. Releases differ in all but the first four."""

    def __init__(self, layer: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layer, self._args, self._kwargs = layer, args, kwargs
        self._named = dict(zip(_PARAMETERS, args, strict=False)) | kwargs

    def run(self, forward: Callable[..., Any], choose: Callable[[Tensor, int], Tensor]) -> Any:
        """Call `forward`, with `choose(scores, k)` giving the columns in place of its `topk`."""
        with _OurTopk(choose) as ours:
            indices = forward(*self._args, **self._kwargs)
        if ours.calls != 1:
            raise UnavailableError(
                f"layer {self.layer}'s indexer called topk {ours.calls} times, not once, so we "
                "cannot select for it; use transformers 5.17 to 5.27, without hub kernels"
            )
        return indices

    def inputs(self) -> Tensor:
        """`[batch * queries, hidden]`. In the first layer, a row depends on its token alone."""
        hidden: Tensor = self._named["hidden_states"]
        return hidden.flatten(0, 1)

    def forward_pass(self) -> Tensor:
        """An object that one forward pass shares with its layers' recomputation, and no other."""
        cosines: Tensor = self._named["position_embeddings"][0]
        return cosines

    def cache(self) -> Any:
        given = (*self._args, *self._kwargs.values())
        return next((each for each in given if hasattr(each, "reorder_cache")), None)

    def visible(self, scores: Tensor) -> Tensor:
        """Early releases pass a dense mask, boolean or additive. Later ones just leave -inf."""
        mask = self._named.get("attention_mask")
        if not isinstance(mask, Tensor) or mask.dim() != 3:
            return scores != -torch.inf
        if mask.dtype != torch.bool:
            mask = mask > torch.finfo(mask.dtype).min / 2
        return mask.expand(scores.shape)


class _OurTopk(TorchFunctionMode):
    """While it is entered, on this thread, `topk` along the keys of 3-D scores is `choose`."""

    def __init__(self, choose: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._choose, self.calls = choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            call = dict(zip(("input", "k", "dim", "largest"), args, strict=False)) | kwargs
            scores = call["input"]
            if scores.dim() == 3 and call.get("dim", -1) in (-1, 2) and call.get("largest", True):
                self.calls += 1
                columns = self._choose(scores, call["k"])
                return torch.return_types.topk((scores.gather(2, columns), columns))
        return func(*args, **kwargs)
