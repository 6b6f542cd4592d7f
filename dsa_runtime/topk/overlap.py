"""Whether tensors may share memory, judged by the ranges of addresses that they span."""

from collections.abc import Iterable

from torch import Tensor


def span(tensor: Tensor) -> int:
    """Return the bytes from the start of its first entry to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.element_size()


def overlaps(out: Tensor, inputs: Iterable[Tensor | None]) -> bool:
    start = out.data_ptr()
    end = start + span(out)
    for each in inputs:
        if each is not None and (first := each.data_ptr()) < end and start < first + span(each):
            return True
    return False


def overlaps_itself(matrix: Tensor) -> bool:
    (rows, cols), (down, across) = matrix.shape, matrix.stride()
    if rows == 1 or cols == 1:
        return (down if cols == 1 else across) == 0
    return min(down, across) == 0 or (down < cols * across and across < rows * down)
