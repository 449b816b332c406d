import pytest

from clinfer_server import Runtime
from tests.conformance.cases import collect


@pytest.fixture(scope="session")
def cases():
    return {case.name: case for case in collect()}


@pytest.fixture(scope="session")
def opencl():
    with Runtime(backends=["opencl"]) as runtime:
        yield runtime
