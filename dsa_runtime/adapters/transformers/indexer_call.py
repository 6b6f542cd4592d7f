"""One call of a transformers indexer: reading its arguments, and taking over its `topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsa_runtime.arguments import FLOAT_DTYPES
from dsa_runtime.errors import UnavailableError
from dsa_runtime.models.precision import at_full_precision, is_autocasting

_PARAMETERS = ("hidden_states", "q_resid", "position_embeddings", "attention_mask")


class IndexerCall:
    """The arguments of `indexer`'s `forward`. Releases differ in all but the first four."""

    def __init__(self, indexer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._indexer, self._args, self._kwargs = indexer, args, kwargs
        named = _by_name(_PARAMETERS, args, kwargs)
        self.layer: int = indexer.layer_idx
        self.hidden: Tensor = named["hidden_states"]
        self.cosines: Tensor = named["position_embeddings"][0]
        # Early releases pass a dense mask. Later ones pass counts, and leave -inf in the scores.
        mask = named.get("attention_mask")
        self.mask = mask if isinstance(mask, Tensor) and mask.dim() == 3 else None
        caches = [each for each in (*args, *kwargs.values()) if hasattr(each, "reorder_cache")]
        self.cache = caches[0] if caches else None
        self.is_generating = self.cache is not None and not torch.is_grad_enabled()

    def run(self, forward: Callable[..., Any], choose: Callable[[Tensor, int], Tensor]) -> Any:
        """Call `forward`, with `choose(scores, k)` giving the columns in place of its `topk`."""
        args, kwargs, device = self._args, self._kwargs, self.hidden.device
        if is_autocasting(device):  # the layers before have left their own dtypes
            args = (*map(self._cast, args[:2]), *args[2:])
            kwargs = {k: self._cast(v) if k in _PARAMETERS[:2] else v for k, v in kwargs.items()}
        ours = _OurTopk(choose)
        with ours:
            indices = at_full_precision(device, forward, *args, **kwargs)
        if ours.calls != 1:
            raise UnavailableError(
                f"layer {self.layer}'s indexer called topk {ours.calls} times, not once, so we "
                "cannot select for it; use transformers 5.17 to 5.27, without hub kernels"
            )
        return indices

    def _cast(self, values: Tensor) -> Tensor:
        dtype = self._indexer.wq_b.weight.dtype
        return values.to(dtype) if dtype in FLOAT_DTYPES else values


class _OurTopk(TorchFunctionMode):
    """While it is entered, on this thread, `topk` along the keys of 3-D scores is `choose`."""

    def __init__(self, choose: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._choose, self.calls = choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            call = _by_name(("input", "k", "dim", "largest"), args, kwargs)
            scores = call["input"]
            if scores.dim() == 3 and call.get("dim", -1) in (-1, 2) and call.get("largest", True):
                self.calls += 1
                columns = self._choose(scores, call["k"])
                return torch.return_types.topk((scores.gather(2, columns), columns))
        return func(*args, **kwargs)


def _by_name(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Without `zip`, whose `strict` torch 2.6 cannot compile."""
    return {**{name: args[at] for at, name in enumerate(names[: len(args)])}, **kwargs}
