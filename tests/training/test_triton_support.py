"""A GPU on which Triton cannot run takes torch's operators, and the log says why, once."""

import sys
from unittest import mock

import pytest
import torch

from dsa_runtime.training.triton_support import runs_triton


def triton_module(version="3.6.0+git1234", error=None):
    module = mock.Mock(__version__=version)
    module.runtime.driver.active.get_current_device.side_effect = error
    return module


@pytest.fixture(autouse=True)
def _forget_devices():
    runs_triton.cache_clear()
    yield
    runs_triton.cache_clear()


@pytest.mark.parametrize(
    ("capability", "triton", "cause"),
    [
        ((8, 0), triton_module(), None),
        ((9, 0), triton_module("3.10.0"), None),
        ((7, 5), triton_module(), "sm_80 or later"),
        ((9, 0), None, "Triton cannot start: import of triton"),
        ((9, 0), triton_module("3.2.0"), "Triton is 3.2.0, and the kernels need 3.6 or later"),
        ((9, 0), triton_module(error=RuntimeError("Failed to find C compiler")), "C compiler"),
    ],
)
def test_the_cause_is_logged_once(capability, triton, cause, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert not runs_triton(torch.device("cpu"))
    assert [runs_triton(torch.device("cuda", 0)) for _ in range(2)] == [cause is None] * 2
    assert [cause in message for message in caplog.messages] == ([True] if cause else [])
