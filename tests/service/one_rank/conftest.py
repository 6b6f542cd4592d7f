"""One server for the whole folder."""

import uuid
from contextlib import contextmanager
from functools import partial

import pytest

from tests.service.job import Job, wait_until
from tests.service.one_rank import hooked
from tests.service.one_rank.steps import post_step

FLAGS = "--cache-tokens 65536 --max-queued-mb 128 --client-timeout 2"


@pytest.fixture(scope="package")
def gate(tmp_path_factory):
    return tmp_path_factory.mktemp("gate") / "shut"


@pytest.fixture(scope="package")
def running(gate):
    with Job(None, FLAGS, env={hooked.GATE: str(gate)}, module=hooked.__name__) as job:
        yield job.wait_ready()
        assert "Traceback" not in job.log


@pytest.fixture
def job(running):
    yield running
    wait_until(lambda: running.metric("dsa_queued_bytes") == 0, 20, "every request to end")
    assert running.metric("dsa_sequences") == running.metric("dsa_cache_pages", state="used") == 0


@pytest.fixture
def holding(gate):
    """Inside `with holding()`, the launches that `hooked` holds up wait."""

    @contextmanager
    def shut():
        gate.touch()
        try:
            yield
        finally:
            gate.unlink()

    return shut


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def post(job, name):
    """Sends a step of the sequence `name`."""
    return partial(post_step, job, name)
