import pytest


@pytest.fixture(scope="session")
def triton():
    return pytest.importorskip("tritonclient.http", reason="needs tritonclient[http]")
