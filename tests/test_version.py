"""A release can be told from the one before it."""

import re
import sys
from pathlib import Path

import pytest

import dsa_runtime
from dsa_runtime import DSAError, RuntimeConfig, TopKRuntime
from tests.ranks import run_ranks


def test_the_changelog_starts_with_this_version():
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert re.search(r"^## (\S+)", changelog, re.MULTILINE)[1] == dsa_runtime.__version__


def _start_with_an_old_rank(rank):
    for name, module in sys.modules.items():
        if rank == 1 and name.startswith("dsa_runtime") and hasattr(module, "__version__"):
            module.__version__ = "0.1.0"
    with pytest.raises(DSAError) as caught:
        TopKRuntime(RuntimeConfig(tp=2, device="cpu"))
    return str(caught.value)


def test_ranks_of_different_versions_do_not_start():
    for message in run_ranks(2, _start_with_an_old_rank):
        assert f"'{dsa_runtime.__version__}' on rank 0; '0.1.0' on rank 1" in message
