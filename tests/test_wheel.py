"""The wheel holds everything, and serves and checks from a new venv, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.service.job import ROOT, Job
from tests.test_docs import snippets

pytestmark = pytest.mark.xdist_group("wheel")
PACKAGES = [ROOT / "dsa_runtime", ROOT / "comm/dsa_comm", ROOT / "launch/dsa_launch"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for package in PACKAGES:
        shutil.copytree(package, folder / package.relative_to(ROOT))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    subprocess.run([sys.executable, "-m", "build", "-wn", folder], check=True)
    (built,) = folder.glob("dist/*.whl")
    return built


@pytest.fixture(scope="module")
def python(wheel, tmp_path_factory):
    """An interpreter with the wheel installed. It borrows this one's third-party packages."""
    folder = tmp_path_factory.mktemp("venv")
    venv.create(folder, symlinks=True)
    interpreter = folder / "bin/python"
    install = ["--python", interpreter, "install", "--no-deps", "--no-index", wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, env=outside_environment())
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return interpreter


def outside_environment():
    return {**os.environ, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"}


def test_the_wheel_holds_every_source_and_both_plug_ins(wheel):
    sources = {
        str(path.relative_to(package.parent))
        for package in PACKAGES
        for path in package.rglob("*")
        if path.suffix in (".py", ".cu", ".cuh", ".typed")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == sources
        (name,) = (name for name in archive.namelist() if name.endswith("entry_points.txt"))
        entry_points = archive.read(name).decode()
    assert "[sglang.srt.plugins]" in entry_points
    assert "[vllm.general_plugins]" in entry_points


def test_the_installed_server_answers_the_readmes_request(python, tmp_path, monkeypatch):
    if shutil.which("curl") is None:
        pytest.skip("needs curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "executable", str(python))
    where = [python, "-c", "import importlib.util as u; print(u.find_spec('dsa_runtime').origin)"]
    origin = subprocess.check_output(where, env=outside_environment(), text=True)
    assert Path(origin).is_relative_to(python.parents[1])

    (request,) = (text for text in snippets("README.md", "sh") if text.startswith("curl"))
    with Job(2, "--tp 2 --dp 2", env={"PYTHONPATH": ""}, fresh=True) as job:
        request = request.replace("localhost:8000", job.wait_ready().url)
        answer = subprocess.check_output(request, shell=True, env={**os.environ, "no_proxy": "*"})
    assert [json.loads(answer)] == [json.loads(text) for text in snippets("README.md", "json")]


def test_the_installed_checker_passes(python, tmp_path):
    flags = ["--tp", "2", "--device", "cpu", "--backend", "native", "--sync", "broadcast"]
    command = [python, "-m", "dsa_launch", "check", *flags]
    assert "pass" in subprocess.check_output(
        command, cwd=tmp_path, env=outside_environment(), text=True
    )
