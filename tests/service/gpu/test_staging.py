"""The pinned blocks that carry a launch's arrays, which every command reuses."""

import numpy as np
import pytest
import torch

from dsa_runtime.protocol.tensors import BF16, to_array
from dsa_runtime.service.dispatch.staging import PinnedStaging

pytestmark = pytest.mark.gpu


@pytest.fixture
def staging():
    return PinnedStaging(torch.device("cuda", 0))


@pytest.mark.parametrize("columns", [0, 1, 1001, 2**18 - 64, 2**18, 2**20])
def test_arrays_of_any_size_and_type_arrive(staging, columns):
    random = np.random.default_rng(columns)
    for _ in range(2):
        arrays = {
            str(dtype): random.integers(1000, size=(1, columns)).astype(dtype)
            for dtype in (BF16, "<f2", "<f4", "<i8")
        }
        for name, tensor in staging.upload(arrays).items():
            assert tensor.is_cuda
            assert np.array_equal(to_array(tensor.cpu()), arrays[name])


def test_an_upload_does_not_overwrite_one_that_is_still_queued(staging):
    torch.cuda._sleep(10**8)
    first = staging.upload({"slots": np.full(100, 1, np.int32)})["slots"].clone()
    second = staging.upload({"slots": np.full(100, 2, np.int32)})["slots"]
    assert (first.tolist(), second.tolist()) == ([1] * 100, [2] * 100)


@pytest.mark.parametrize("rows", [0, 3, 512, 513])
def test_an_answer_outlives_the_next_launch(staging, rows):
    answers = [staging.download(staging.output(rows, 2048).fill_(value)) for value in (1, 2)]
    for value, answer in enumerate(answers, 1):
        assert np.array_equal(answer, np.full((rows, 2048), value))
