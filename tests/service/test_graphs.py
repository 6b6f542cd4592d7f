"""Where graphs are captured, with stand-ins for torch's CUDA calls."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from dsa_runtime.service import server
from dsa_runtime.service.dispatch.graphs import Graphs

SECOND_GPU = torch.device("cuda", 1)


def test_the_runtimes_gpu_is_current_before_anything_is_allocated():
    runtime = mock.Mock(device=SECOND_GPU)
    with (
        mock.patch.object(torch.cuda, "set_device") as set_device,
        mock.patch.multiple(
            server, BackendSupport=mock.DEFAULT, PinnedStaging=mock.Mock(side_effect=StopIteration)
        ),
        pytest.raises(StopIteration),
    ):
        server._serve(runtime, SimpleNamespace(), None, {})
    set_device.assert_called_once_with(SECOND_GPU)


def test_graphs_are_captured_on_a_stream_of_their_buffers_gpu():
    with mock.patch.object(torch, "cuda") as cuda:
        Graphs(lambda *_: None, {}, mock.MagicMock(device=SECOND_GPU), (1, 4))
    cuda.Stream.assert_called_once_with(SECOND_GPU)
    assert [call.kwargs["stream"] for call in cuda.graph.call_args_list] == [cuda.Stream()] * 2
