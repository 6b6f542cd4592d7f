import pytest
import torch


def pytest_configure():
    torch.set_num_threads(1)  # test workers and ranks already fill the cores


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        pytest.importorskip("cuda.bindings", reason="needs cuda-bindings")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
