"""One call of a transformers indexer: reading its arguments, and taking over its `topk`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dsa_runtime.adapters.transformers.known_indexers import IndexerClass
from dsa_runtime.arguments import FLOAT_DTYPES, INDEX_DTYPES
from dsa_runtime.errors import UnavailableError
from dsa_runtime.models.precision import at_full_precision, is_autocasting

_ACTIVATIONS = ("hidden_states", "q_resid", "q_residual")


class IndexerCall:
    """Reads the arguments of one call of `indexer.forward`, and runs that call."""

    def __init__(
        self, indexer: Any, kind: IndexerClass, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._indexer, self._kind, self._args, self._kwargs = indexer, kind, args, kwargs
        named = _by_name(kind.parameters, args, kwargs)
        self.layer: int = indexer.layer_idx
        self.hidden: Tensor = named["hidden_states"]
        # Early releases pass a dense mask. Later ones pass counts, and leave -inf in the scores.
        mask: Any = named.get("attention_mask")
        self.mask = mask if isinstance(mask, Tensor) and mask.dim() == 3 else None
        counted = isinstance(mask, Tensor) and mask.dim() < 3 and mask.dtype in INDEX_DTYPES
        self.counts: Tensor | None = mask if counted else None
        if kind.needs_counts and not counted:
            raise UnavailableError(
                f"layer {self.layer}'s indexer was not given counts of tokens as its "
                "attention_mask, so we cannot select for it; use transformers 5.27"
            )
        has_rope = "position_embeddings" in kind.parameters
        self.marker: Tensor = named["position_embeddings"][0] if has_rope else mask
        """A tensor that the model makes anew for each forward pass, and gives to every layer."""
        caches = [each for each in (*args, *kwargs.values()) if hasattr(each, "reorder_cache")]
        self.cache = caches[0] if caches else None
        self.has_new_cache = False
        """Whether the open record block sees this cache for the first time."""
        self.is_generating = self.cache is not None and not torch.is_grad_enabled()

    def run(self, forward: Callable[..., Any], choose: Callable[[Tensor, int], Tensor]) -> Any:
        """Call `forward`, with `choose(scores, k)` giving the columns in place of its `topk`."""
        args, kwargs, device = self._args, self._kwargs, self.hidden.device
        if is_autocasting(device):  # earlier layers have left activations of other dtypes
            names = self._kind.parameters
            cast = [self._cast(names[at], each) for at, each in enumerate(args[: len(names)])]
            args = (*cast, *args[len(names) :])
            kwargs = {name: self._cast(name, each) for name, each in kwargs.items()}
        ours = _OurTopk(choose)
        with ours:
            indices = at_full_precision(device, forward, *args, **kwargs)
        if ours.calls != 1:
            raise UnavailableError(
                f"layer {self.layer}'s indexer called topk {ours.calls} times, not once, so we "
                "cannot select for it; use transformers 5.17 to 5.27, without hub kernels"
            )
        return indices

    def _cast(self, name: str, value: Any) -> Any:
        dtype = getattr(self._indexer, self._kind.projection).weight.dtype
        return value.to(dtype) if name in _ACTIVATIONS and dtype in FLOAT_DTYPES else value


class _OurTopk(TorchFunctionMode):
    """Inside this mode, on this thread, `choose` replaces a `topk` over the keys of scores.

    Scores are `[batch, queries, keys]`, or `[batch, heads, queries, keys]`.
    """

    def __init__(self, choose: Callable[[Tensor, int], Tensor]) -> None:
        super().__init__()
        self._choose, self.calls = choose, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            call = _by_name(("input", "k", "dim", "largest"), args, kwargs)
            scores = call["input"]
            along_keys = scores.dim() in (3, 4) and call.get("dim", -1) in (-1, scores.dim() - 1)
            if along_keys and call.get("largest", True):
                self.calls += 1
                columns = self._choose(scores.detach(), call["k"])
                return torch.return_types.topk((scores.gather(-1, columns), columns))
        return func(*args, **kwargs)


def _by_name(names: tuple[str, ...], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. torch 2.6 cannot compile `zip` with `strict`."""
    return {**{name: args[at] for at, name in enumerate(names[: len(args)])}, **kwargs}
