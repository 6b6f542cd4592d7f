"""What the Makefile's targets would run on a fresh machine."""

import configparser
import os
import shlex
import subprocess

import pytest
from packaging.requirements import Requirement

from tests.service.job import ROOT


def installs(target, folder):
    """The words after `pip install`, for each install of a dry run."""
    places = [f"{name}={folder / name}" for name in ("VENV", "OLDEST_VENV", "ENGINES")]
    environment = {**os.environ, "MAKEFLAGS": ""}  # not those of the make that runs the tests
    output = subprocess.check_output(
        ["make", "--dry-run", target, *places], cwd=ROOT, env=environment, text=True
    )
    lines = (line.partition(" pip install ")[2] for line in output.splitlines())
    return [shlex.split(line) for line in lines if line]


@pytest.mark.parametrize("target", ["serve", "test", "lint", "test-oldest", "test-engines"])
def test_no_install_is_silent(target, tmp_path):
    words = {word for install in installs(target, tmp_path) for word in install}
    assert any(word.startswith("torch") for word in words)
    assert not words & {"--quiet", "-q"}


def test_the_oldest_versions_are_those_that_setup_cfg_allows(tmp_path):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    floors = setup["options"]["install_requires"].split()
    (install,) = installs("test-oldest", tmp_path)
    assert {floor.replace(">=", "==") for floor in floors} <= set(install)
    (safetensors,) = (Requirement(each) for each in floors if each.startswith("safetensors"))
    assert "0.4.1" not in safetensors.specifier  # it cannot read FP8
