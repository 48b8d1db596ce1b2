"""Tests that take the `device` fixture run the kernels: on a GPU if there is one, and else on the CPU executor."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from .simt.build import build

ON_GPU = torch.cuda.is_available() and not os.environ.get("CROWDOPS_TEST_EXECUTOR")

# The switch is read on import. Child processes do not get it, and so run as a user's would.
_executor = "" if ON_GPU else os.environ.pop("CROWDOPS_TEST_EXECUTOR", None) or str(build())
with mock.patch.dict(os.environ, CROWDOPS_TEST_EXECUTOR=_executor):
    import crowdops

settings.register_profile(
    "crowdops",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("crowdops")


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, default=40, help="random cases for each operator")
    parser.addoption("--large", action="store_true", help="also run the cases past 2^31 elements on the executor")


@pytest.fixture(scope="session", autouse=True)
def _cpu_takes_the_reference():
    with crowdops.use_reference(not ON_GPU):
        yield


@pytest.fixture
def device():
    """The device whose tensors go through the kernels, with TF32 off and cuDNN deterministic."""
    torch.manual_seed(0)
    with crowdops.use_reference(False), torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch.device("cuda" if ON_GPU else "cpu")


@pytest.fixture(params=["kernel", "reference"])
def either(request, device):
    """The same device, once for each path."""
    with crowdops.use_reference(request.param == "reference"):
        yield device


@pytest.fixture
def gpu(device):
    if not ON_GPU:
        pytest.skip("needs a GPU")
    return device


@pytest.fixture
def large(device, request):
    """The device for a case of up to 16 GB, which takes the executor minutes."""
    if torch.cuda.mem_get_info()[0] < 16 << 30 if ON_GPU else not request.config.getoption("--large"):
        pytest.skip("needs a large GPU, or --large")
    return device


@pytest.fixture(scope="session")
def shanghaitech():
    """The folder that holds part_A and part_B."""
    if not os.environ.get("CROWDOPS_DATA"):
        pytest.skip("CROWDOPS_DATA is not set")
    return Path(os.environ["CROWDOPS_DATA"])
