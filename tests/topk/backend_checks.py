"""Problems for the library backends, whose order within a row is their own."""

import pytest
import torch

from dsa_runtime import RuntimeConfig, available_backends
from dsa_runtime.topk.registry import backend_class
from tests.selection_checks import ints, seeded


def usable(name, device, **settings):
    if reason := available_backends(device)[name]:
        pytest.skip(reason)
    return backend_class(name)(RuntimeConfig(**settings))


def tie_free(rows, cols, seed=0):
    """Bell-shaped scores, no two of a row equal."""
    levels = torch.special.ndtri((torch.arange(cols, dtype=torch.float64) + 0.5) / cols).float()
    generator = seeded(seed)
    return torch.stack([levels[torch.randperm(cols, generator=generator)] for _ in range(rows)])


def problem(k, starts):
    """Lengths at every edge, and the worst of scores outside each window."""
    lengths = ints(4 * k + 3, 0, -1, 1, k - 1, k, k + 1, 3 * k)
    row_starts = ints(1, 0, 2, 3, k, 7, 64, k + 9) if starts else torch.zeros_like(lengths)
    scores = tie_free(len(lengths), 4 * k + 77)
    columns = torch.arange(scores.shape[1]) - row_starts[:, None]
    scores[columns < 0] = torch.nan
    scores[columns >= lengths[:, None]] = torch.inf
    return scores, lengths, row_starts if starts else None


def mappings(rows, cols):
    """Keywords for `select_topk`, by name."""

    def table(tables, page_size):
        pages = -(-cols // page_size)
        return torch.randperm(tables * pages, generator=seeded(1)).view(tables, pages).int()

    return {
        "ragged": {"offsets": torch.arange(rows) * 1001},
        "paged": {"page_table": table(rows, 64)},
        "tokens": {"page_table": table(rows + 1, 1), "page_size": 1},
        "shared": {"page_table": table(3, 48).long(), "page_size": 48}
        | {"table_rows": torch.arange(rows) * 2 % 3},
    }


def on(device, options):
    return {name: v.to(device) if torch.is_tensor(v) else v for name, v in options.items()}


def assert_same_sets(found, expected):
    """The same entries in each row, with -1 in the same places."""
    found, expected = found.cpu(), expected.cpu()
    assert found.dtype == torch.int32
    assert torch.equal(found < 0, expected < 0)
    assert torch.equal(found.sort().values, expected.sort().values)
