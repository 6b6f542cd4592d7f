"""Making a checkout, and engines without their dependencies, behave as if installed."""

import configparser
import functools
import importlib.metadata
import importlib.util
from pathlib import Path

import pytest
import torch


def skip_without(engine):
    """An engine that is there but fails to import is a failure, where `importorskip` may skip."""
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}: make test-engines")


def advertise_entry_points(folder):
    """Make `folder`, once on the path, stand for an installed dsa-runtime."""
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[3] / "setup.cfg")
    info = Path(folder, "dsa_runtime-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: dsa-runtime\nVersion: 0\n")
    groups = setup["options.entry_points"].items()
    (info / "entry_points.txt").write_text("".join(f"[{name}]{text}\n" for name, text in groups))
    return str(folder)


@functools.cache
def let_torchvision_import():
    """Both engines import it. PyPI's build cannot load its operators beside a CPU-only torch."""
    builds = [each.version for each in importlib.metadata.distributions(name="torchvision")]
    if "+cpu" in torch.__version__ and builds and "+cpu" not in builds[0]:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


def load_vllm_plugins_again():
    from vllm import plugins

    plugins.plugins_loaded = False
    plugins.load_general_plugins()
