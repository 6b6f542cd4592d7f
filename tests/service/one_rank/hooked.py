"""The server, with faults that a request's k or width sets off. It has a group of one."""

import os
import sys
import time
from pathlib import Path

import torch

from dsa_runtime import Indexer, TopKRuntime, serve

NO_MEMORY, HELD, COMPILES = 101, 102, 103
NO_MEMORY_TO_SORT = 777
GATE = "DSA_TEST_GATE"
"""Names a file. While it exists, launches with k = HELD, and new shapes with k = COMPILES, wait."""
_compiled = set()


def _fault(k, shape):
    if k == NO_MEMORY:
        torch.empty(2**60, dtype=torch.uint8)
    if k == HELD or (k == COMPILES and shape not in _compiled):
        _compiled.add(shape)
        while Path(os.environ[GATE]).exists():
            time.sleep(0.01)


def _select(self, scores, lengths, k, *, select=TopKRuntime.select, **options):
    if k in (NO_MEMORY, HELD, COMPILES):
        _fault(k, scores.shape)
    return select(self, scores, lengths, k, **options)


def _index(self, queries, *others, select=Indexer.select, **options):
    _fault(options.get("k"), queries.shape)
    return select(self, queries, *others, **options)


def _sort(self, *arguments, sort=torch.Tensor.sort, **options):
    if self.shape[-1] == NO_MEMORY_TO_SORT:
        _fault(NO_MEMORY, None)
    return sort(self, *arguments, **options)


if __name__ == "__main__":
    TopKRuntime.select, Indexer.select, torch.Tensor.sort = _select, _index, _sort
    sys.exit(serve.main())
