import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode

import crowdops
from crowdops.ops import backend


@pytest.fixture
def cuda_without_kernels(monkeypatch):
    monkeypatch.setattr(backend, "_EXECUTOR", None)
    monkeypatch.setattr(backend, "extension", None)
    monkeypatch.setattr(backend, "missing", "it was never built")
    with crowdops.use_reference(False), FakeTensorMode():
        yield torch.empty(1, 2, 3, 4, device="cuda")


def test_a_cuda_tensor_never_takes_the_reference_unnoticed(cuda_without_kernels):
    with pytest.raises(RuntimeError, match=r"cuda:0: it was never built.*pip install.*CROWDOPS_REFERENCE=1"):
        crowdops.strip_pool(cuda_without_kernels)


def test_the_reference_can_be_asked_for(cuda_without_kernels):
    with crowdops.use_reference():
        assert not backend.takes_kernel(cuda_without_kernels)
    assert backend.why_reference(cuda_without_kernels) is None


def test_import_is_light():
    """Nothing beyond the standard library and what torch imports itself."""
    program = """
import sys, torch
before = set(sys.modules)
import crowdops
new = {name.split(".")[0] for name in set(sys.modules) - before} - set(sys.stdlib_module_names)
print(sorted(new - {"torch"}), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "['crowdops'] False"
