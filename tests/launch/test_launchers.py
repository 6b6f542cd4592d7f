"""`python -m dsa_launch`, with real torchrun jobs. They use the GPUs where there are any."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request

import psutil
import pytest

from dsa_launch.check.report import INDEXER
from dsa_launch.testing import assert_split
from tests.forking import forking_path
from tests.service.job import free_port, is_running

ENVIRONMENT = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
FORKING = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join([*forking_path(), ENVIRONMENT["PYTHONPATH"]]),
}
QUICK = ("--backend", "native", "--repeats", "1")
SYNCS = {"broadcast", "sharded", "replicated", "auto", "context-parallel"}


@contextlib.contextmanager
def launched(*words):
    command = [sys.executable, "-m", "dsa_launch", *map(str, words)]
    with subprocess.Popen(command, env=FORKING, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            yield launcher
        finally:
            launcher.terminate()


@pytest.fixture
def forking(monkeypatch):
    """For `assert_split`, which hands on our path."""
    monkeypatch.setattr(sys, "path", forking_path() + sys.path)


def passed_syncs(report, split):
    cases = report["cases"]
    return {case["sync"] for case in cases if (case["split"], case["status"]) == (split, "pass")}


def test_check_passes_a_sweep_of_splits(tmp_path):
    splits = [(2, 1), (4, 1), (4, 2), (4, 4), (8, 2)]
    sweep = [f"{tp},{dp}" for tp, dp in splits]
    with launched("check", "--sweep", *sweep, *QUICK, "--json", tmp_path / "r.json") as launcher:
        table = launcher.communicate()[0]
    assert launcher.returncode == 0, table
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["version"], report["passed"]) == (1, True)
    assert all(passed_syncs(report, f"tp={tp} dp={dp}") == SYNCS for tp, dp in splits)
    assert all(case["microseconds"] > 0 for case in report["cases"] if case["status"] == "pass")
    assert "groups [0..3] [4..7]" in table
    assert table.splitlines()[-1].startswith("PASSED")


@pytest.mark.usefixtures("forking")
def test_the_pytest_helper_passes_a_group_of_one():
    report = assert_split(1, 1, *QUICK)
    assert passed_syncs(report.as_json(), "tp=1 dp=1") == SYNCS
    assert {outcome.transport for outcome in report.outcomes} == {"none"}


def test_check_times_the_indexer_and_says_which_mode_to_pick():
    """Its ranks are not forked: every mode must agree between interpreters that share no seed."""
    report = assert_split(2, 1, *QUICK, "--batch", "2", "--context", "3K", "--heads", "16")
    times = {each.sync: each.microseconds for each in report.outcomes if each.backend == INDEXER}
    assert times.keys() == SYNCS - {"context-parallel"}
    assert times[fastest := report.fastest_syncs["tp=2 dp=1"]] == min(times.values()) > 0
    assert f"2 x 3,072 tokens, 16 heads, pick --sync {fastest}" in report.table()


def test_check_passes_across_two_nodes():
    address = f"127.0.0.1:{free_port()}"
    flags = (
        "check",
        "--tp",
        4,
        "--dp",
        2,
        "--nnodes",
        2,
        "--rendezvous",
        address,
        "--json",
        *QUICK,
    )
    with launched(*flags, "--node-rank", 0) as first, launched(*flags, "--node-rank", 1) as second:
        reports = [json.loads(node.communicate()[0]) for node in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0)
    assert reports[0]["cases"] == reports[1]["cases"]
    assert passed_syncs(reports[0], "tp=4 dp=2") == SYNCS


@pytest.mark.usefixtures("forking")
def test_check_fails_when_a_backend_diverges_on_one_rank():
    with pytest.raises(AssertionError, match="check exited with 1") as caught:
        assert_split(2, 1, "--import", "tests.launch.diverging", "--backend", "diverging")
    failures = [line for line in str(caught.value).splitlines() if line.startswith("FAIL tp=2")]
    # The other modes repair it, and so does `auto` if it divides the call.
    assert {line.split()[4] for line in failures} - {"auto"} == {"replicated"}
    assert all("tied scores, paged: rank 0 and rank 1 disagree" in line for line in failures)


def test_a_restarted_job_forms_new_groups():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "tests.launch.restarting"]
    output = subprocess.check_output(command, env=FORKING, text=True)
    assert output.count("attempt 1 received 10") == 2


@pytest.mark.parametrize(
    ("target", "how", "status"),
    [
        ("launcher", signal.SIGINT, 0),
        ("launcher", signal.SIGKILL, -signal.SIGKILL),
        ("torchrun", signal.SIGKILL, 128 + signal.SIGKILL),
    ],
)
def test_serve_leaves_no_process_behind(target, how, status):
    tp = 2 if how == signal.SIGINT else 1
    with launched("serve", "--tp", tp, "--port", 0, "--device", "cpu") as launcher:
        ready = next(line for line in launcher.stdout if "ready at " in line)
        url = ready.split("ready at ")[1].split()[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"{url}/v2/health/ready").status == 200
        family = psutil.Process(launcher.pid).children(recursive=True)
        assert len(family) == 1 + tp
        os.kill(launcher.pid if target == "launcher" else family[0].pid, how)
        assert launcher.wait(60) == status
        deadline = time.monotonic() + (60 if status < 0 else 0)
        while any(map(is_running, family)) and time.monotonic() < deadline:
            time.sleep(0.1)
        assert not any(map(is_running, family))
