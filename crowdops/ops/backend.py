"""Loads the extension, and decides between an operator's kernels and its reference."""

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
from torch import Tensor

from ..reference._autograd import transforms_active

_EXECUTOR = os.environ.get("CROWDOPS_TEST_EXECUTOR")  # the tests' host build of the kernels, see tests/simt


def _load() -> tuple[ModuleType | None, str | None]:
    if _EXECUTOR:
        spec = importlib.util.spec_from_file_location("_C", _EXECUTOR)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module, None
    if torch.version.cuda is None:
        return None, "this torch is not a CUDA build"
    if importlib.util.find_spec("crowdops._C") is None:
        return None, "crowdops was installed without its kernels (it needs nvcc and a CUDA build of torch)"
    try:
        return importlib.import_module("crowdops._C"), None
    except ImportError as error:
        return None, f"the kernels do not load: {error}"


extension, missing = _load()
"""The compiled module or None, and the reason for None."""

_reference_wanted = os.environ.get("CROWDOPS_REFERENCE", "") not in ("", "0")


@contextmanager
def use_reference(enabled: bool = True) -> Iterator[None]:
    """Makes every operator run its plain-PyTorch reference inside the block, on all threads."""
    global _reference_wanted
    before, _reference_wanted = _reference_wanted, enabled
    try:
        yield
    finally:
        _reference_wanted = before


def why_reference(x: Tensor, empty_ok: bool = False) -> str | None:
    """Why an operator given `x` runs its reference, or None where it is due to run its kernels.

    `empty_ok` is for kernels that have work to do on an empty `x`.
    """
    if not (x.is_cpu if _EXECUTOR else x.is_cuda):
        return "the tensor is not on a CUDA device"
    if _reference_wanted:
        return "use_reference() or CROWDOPS_REFERENCE asks for it"
    if x.dtype == torch.float64:
        return "the kernels do not compute in fp64"
    if not empty_ok and x.numel() == 0:
        return "the tensor is empty"
    if transforms_active():
        return "torch.func or forward-mode autograd is active"
    if (torch.compiler.is_exporting() or torch.jit.is_tracing()) and torch.onnx.is_in_onnx_export():
        return "ONNX has only standard operators"
    return None


def takes_kernel(x: Tensor, empty_ok: bool = False) -> bool:
    if why_reference(x, empty_ok) is not None:
        return False
    if extension is None:
        raise RuntimeError(
            f"crowdops cannot run on {x.device}: {missing}. Put nvcc on PATH and rebuild with "
            "`pip install --force-reinstall --no-deps --no-cache-dir <source>`, or ask for the slower plain-PyTorch "
            "path with CROWDOPS_REFERENCE=1 or `with crowdops.use_reference():`."
        )
    return True
