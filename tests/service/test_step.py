"""Reading the tensors of an indexer step."""

import pytest
import torch

from dsa_runtime import ServiceError
from dsa_runtime.protocol.tensors import to_array
from dsa_runtime.service.indexer.bounded_dict import BoundedDict
from dsa_runtime.service.indexer.executor import graph_name
from dsa_runtime.service.indexer.step import Tokens, check_finite


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, -torch.nan])
def test_only_what_is_not_finite_is_refused(dtype, value):
    limits = torch.finfo(dtype)
    keys = torch.tensor([[limits.max, limits.min, -0.0, limits.tiny / 2]], dtype=dtype)
    check_finite(Tokens(to_array(keys), None, None))
    keys[0, 2] = value
    with pytest.raises(ServiceError, match=rf"keys\[0, 2\] is {value}"):
        check_finite(Tokens(to_array(keys), None, None))


def test_a_bounded_dict_drops_the_entry_written_longest_ago():
    entries = BoundedDict(2)
    for value, key in enumerate("abac"):
        entries[key] = value
    assert dict(entries) == {"a": 2, "c": 3}


def test_only_the_head_counts_that_are_captured_name_a_graph():
    assert [heads for heads in (4, 8, 16, 32, 64) if graph_name(heads, False)] == [16, 32, 64]
