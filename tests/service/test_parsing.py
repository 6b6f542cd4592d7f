"""The shortcuts in reading a request give what the long way gives."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_runtime import ServiceError
from dsa_runtime.protocol import messages as protocol
from dsa_runtime.protocol.tensors import to_array
from dsa_runtime.service.indexer.step import SIGNATURE, Tokens, check_finite

BINARY = bytearray(np.arange(6, dtype="<f4").tobytes())
KEYS = {"name": "keys", "datatype": "FP32", "shape": [2, 3], "parameters": {"binary_data_size": 24}}
MEMBERS = [
    f'"inputs": {json.dumps([KEYS])}',
    f'"inputs": {json.dumps([{"name": "weights", "data": [1, 2]}, KEYS])}',
    '"parameters": {"k": 2, "binary_data_output": true}',
    '"parameters":{"sequence_id": "parameters"}',
    '"parameters": {"k": 2, "k": 3}',
    '"parameters": {"layer": {"parameters": {}}}',
    '"parameters": null',
    '"parameters": 7',
    r'"x\"parameters": {}',
    r'"id": "\"parameters\": {}}"',
    '"id": "parameters"',
    '"outputs": [{"name": "indices", "parameters": {"binary_data": false}}]',
]


def outcome(text):
    try:
        request = protocol.decode_request(SIGNATURE, text, BINARY)
    except ServiceError as error:
        return str(error)
    inputs = {name: values.tolist() for name, values in request.inputs.items()}
    return inputs, request.parameters, request.id, request.binary_output


@settings(max_examples=1500, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(MEMBERS), max_size=2),
    st.sampled_from(MEMBERS[:2]),
    st.integers(0, 2),
    st.sampled_from(["}", "}", "}\n", "", "}}", ",}"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_a_remembered_opening_changes_no_outcome(members, inputs, place, ending, encoding):
    text = "{" + ", ".join([*members[:place], inputs, *members[place:]]) + ending
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(protocol, "_SHORT_TEXT", 0)
        expected = outcome(text.encode(encoding))
    assert outcome(text.encode(encoding)) == expected


def test_steps_that_differ_in_parameters_share_an_opening():
    protocol._read_opening.cache_clear()
    for position in range(3):
        text = json.dumps({"inputs": [KEYS], "parameters": {"position": position}}).encode()
        assert outcome(text)[1] == {"position": position}
    assert protocol._read_opening.cache_info().hits == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, -torch.nan])
def test_only_what_is_not_finite_is_refused(dtype, value):
    limits = torch.finfo(dtype)
    keys = torch.tensor([[limits.max, limits.min, -0.0, limits.tiny / 2]], dtype=dtype)
    check_finite(Tokens(to_array(keys), None, None))
    keys[0, 2] = value
    with pytest.raises(ServiceError, match=rf"keys\[0, 2\] is {value}"):
        check_finite(Tokens(to_array(keys), None, None))
