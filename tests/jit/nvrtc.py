"""What the tests that compile kernels share. Compiling needs NVRTC but no GPU."""

import importlib.util

import pytest

ELF = b"\x7fELF"
"""The first bytes of a cubin."""
_INSTALLED = importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")
needs_nvrtc = pytest.mark.skipif(not _INSTALLED, reason="needs cuda-bindings and NVRTC")
