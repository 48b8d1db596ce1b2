"""Checks that two modules compute the same, by running copies of them in fp64 on the CPU with random weights."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

TOLERANCE = 1e-9
# (N, H, W) and the input's scale. The large one reaches the clamps of ReLU6, hard sigmoids and the like.
PROBES = (((2, 23, 5), 1.0), ((3, 6, 14), 100.0))


class Mismatch(Exception):
    """Why a module cannot be swapped."""


def require_same_function(old: nn.Module, new: nn.Module, channels: int) -> None:
    """Raises `Mismatch` unless both agree in outputs, gradients and running statistics, in both modes."""
    with _isolated():
        try:
            _compare(_random_copy(old), _random_copy(new), channels)
        except Mismatch:
            raise
        except Exception as error:  # from foreign code, so of any kind
            cause = (str(error).splitlines() or [""])[0]
            raise Mismatch(f"it could not be checked ({type(error).__name__}: {cause})") from error


@contextmanager
def _isolated() -> Iterator[None]:
    """Neither depends on the caller's modes nor changes its random streams."""
    state = random.getstate()
    try:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
            yield
    finally:
        random.setstate(state)


def _random_copy(module: nn.Module) -> nn.Module:
    """Trained or initial weights could hide a difference, as a zero does."""
    module = copy.deepcopy(module).to_empty(device="cpu").double().requires_grad_()
    torch.default_generator.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        for buffer in module.buffers():
            buffer.copy_(1 + torch.rand(buffer.shape))
    return module


def _compare(old: nn.Module, new: nn.Module, channels: int) -> None:
    for training, mode in ((False, "eval"), (True, "training")):
        old.train(training)
        new.train(training)
        for (batch, height, width), scale in PROBES:
            x = scale * torch.randn(batch, channels, height, width, dtype=torch.float64)
            upstream = torch.randn_like(x)
            theirs, ours = _observe(old, x, upstream), _observe(new, x, upstream)
            for what, found in theirs.items():
                if not _agree(found, ours[what]):
                    raise Mismatch(f"it gives other {what} than ours in {mode} mode")
        _BranchFinder().trace(old)
    if _takes(old, torch.randn(2, channels, 3, 4, 5, dtype=torch.float64)):
        raise Mismatch("it also takes volumes, which ours does not")


def _observe(module: nn.Module, x: Tensor, upstream: Tensor) -> dict[str, list[Tensor]]:
    leaf = x.clone().requires_grad_()
    given, attributes, dice = leaf.clone(), _attributes(module), (torch.get_rng_state(), random.getstate())
    y = module(given)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        raise Mismatch("it does not return one tensor of its input's shape")
    if not torch.equal(given, x):
        raise Mismatch("it overwrites its input")
    if not torch.equal(dice[0], torch.get_rng_state()) or dice[1] != random.getstate():
        raise Mismatch("it draws random numbers")
    if attributes != _attributes(module):
        raise Mismatch("its forward stores something on the module")
    gradients = torch.autograd.grad(y, [leaf, *module.parameters()], upstream, materialize_grads=True)
    return {"outputs": [y], "gradients": list(gradients), "running statistics": list(module.buffers())}


def _attributes(module: nn.Module) -> list[tuple[str, int, int]]:
    return [
        (name, id(value), len(value) if isinstance(value, (list, dict)) else 0) for name, value in vars(module).items()
    ]


def _agree(theirs: list[Tensor], ours: list[Tensor]) -> bool:
    if not ours:
        return not theirs
    # As one vector: a gradient that is zero in theory, as before a norm, holds only rounding errors.
    a, b = (torch.cat([tensor.detach().double().flatten() for tensor in side]) for side in (theirs, ours))
    return bool((a - b).norm() <= TOLERANCE * b.norm())


def _takes(module: nn.Module, x: Tensor) -> bool:
    try:
        module(x)
    except Exception:
        return False
    return True


class _BranchFinder(torch.fx.Tracer):
    """A few inputs speak for all only if every input takes the same path."""

    def to_bool(self, obj: torch.fx.Proxy) -> bool:
        raise Mismatch("its forward branches on its input's size, dtype or values")
