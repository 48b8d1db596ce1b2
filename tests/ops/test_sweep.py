"""Seeded random shapes, strides, dtypes and arguments. `--sweep=2000` is the full run."""

import importlib
import random

import pytest
import torch

import crowdops

from .. import cases
from ..harness import BARS, VIEWS, Case, errors, exact, judge


def channels(rng):
    return rng.choice([rng.randint(1, 20), 4 * rng.randint(1, 6), 8 * rng.randint(1, 10)])


def shape(rng, least=1):
    side = rng.choice([6, 14, 40])
    return rng.randint(1, 3), channels(rng), rng.randint(least, least + side), rng.randint(least, least + side)


def flip(rng):
    return rng.random() < 0.5


def geometry(rng, kernel):
    stride, dilation = ((rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])) for _ in range(2))
    padding = rng.randint(0, 3), rng.randint(0, 3)
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + rng.randint(0, 9) for k, p, d in zip(kernel, padding, dilation, strict=True)
    ]
    return size, {"stride": stride, "padding": padding, "dilation": dilation, "bias": flip(rng)}


def deform(rng):
    c, kernel = channels(rng), (rng.randint(1, 4), rng.randint(1, 4))
    groups, offset_groups = (rng.choice([1, rng.choice([d for d in range(1, c + 1) if c % d == 0])]) for _ in range(2))
    out = channels(rng) if groups == 1 else groups * rng.choice([1, 1, 2, 8])
    size, options = geometry(rng, kernel)
    options |= {"groups": groups, "offset_groups": offset_groups, "mask": flip(rng)}
    return cases.deform(rng.randint(1, 3), c, *size, out, kernel, **options)


def nd_conv(rng):
    size, options = geometry(rng, (3, 3))
    return cases.nd_conv(rng.randint(1, 3), channels(rng), *size, channels(rng), form=form(rng), **options)


def form(rng):
    return rng.choice(["printed", "parallelogram", "collinear"])


def window(rng):
    size, padding = rng.choice([11, 11, 2 * rng.randint(0, 15) + 1]), rng.choice(["same", "valid"])
    n, _, h, w = shape(rng, size if padding == "valid" else 1)
    return (n, rng.randint(1, 4), h, w), {"window_size": size, "padding": padding, "sigma": rng.uniform(0.6, 3)}


def ssim(rng):
    size, options = window(rng)
    return cases.ssim(*size, flip(rng), rng.choice(["mean", "image", "none"]), **options)


def counting_loss(rng):
    size, options = window(rng)
    return cases.counting_loss(*size, **options)


def density_map(rng):
    size, stride = (rng.randint(1, 150), rng.randint(1, 150)), rng.choice([1, 2, 4, 8, rng.randint(1, 40)])
    sigma = rng.choice([None, rng.uniform(0.2, 40)])
    batch = [torch.rand(rng.choice([0, 1, 2, 3, 40, 300]), 2) * 170 - 10 for _ in range(rng.randint(1, 3))]
    return Case(lambda *images: crowdops.density_map(list(images), size, sigma, stride), batch)


DRAWS = {
    "deform_conv2d": deform,
    "nd_conv2d": nd_conv,
    "nd_loss": lambda rng: cases.nd_loss(*shape(rng), form(rng), rng.choice(["sum", "none"])),
    "eca": lambda rng: cases.eca(*shape(rng), 2 * rng.randint(0, 4) + 1, flip(rng)),
    "strip_pool": lambda rng: cases.strip_pool(*shape(rng)),
    "strip_block": lambda rng: cases.strip_block(*shape(rng, 4), flip(rng), (rng.randint(2, 20), rng.randint(2, 12))),
    "ssim": ssim,
    "counting_loss": counting_loss,
    "mfg_head": lambda rng: cases.mfg_head(*shape(rng), logits=rng.choice([0.5, 4, 30])),
    "norm_act": lambda rng: (
        cases.norm_act(*shape(rng, 2), flip(rng), flip(rng)) if flip(rng) else cases.bias_act(*shape(rng), flip(rng))
    ),
    "density_map": density_map,
}


def sensitivities(case, expected):
    """How far the exact results move when the inputs move by one rounding of their dtype: the most of a few tries."""
    rounding = torch.finfo(case.inputs[0].dtype).eps

    def moved():
        inputs = [x if x is None else x.double() * (1 + rounding * torch.randn_like(x)) for x in case.inputs]
        return errors(case, exact(Case(case.function, inputs)), expected)

    return [max(column) for column in zip(*(moved() for _ in range(8)), strict=True)]


@pytest.mark.parametrize("name", DRAWS)
def test_sweep(name, device, request, monkeypatch):
    """A result meets its bar, unless it is so ill-conditioned (a lone sum that cancels, a sample on a kink) that one
    rounding of the inputs moves the exact result at least half as far."""
    count, ill_conditioned = request.config.getoption("--sweep"), 0
    for seed in range(count):
        rng = random.Random(f"{name} {seed}")
        torch.manual_seed(seed)
        workspace = rng.choice([1 << 27, 1 << 27, rng.randint(0, 100_000)])
        monkeypatch.setattr(importlib.import_module("crowdops.ops.deform_conv2d"), "WORKSPACE", workspace)
        case = DRAWS[name](rng).to(device, rng.choice(list(BARS)))
        case.inputs = [
            VIEWS[rng.choice([*VIEWS, "nchw", "channels_last", "channels_last"])](x)
            if x is not None and x.dim() == 4
            else x
            for x in case.inputs
        ]
        expected = exact(case)
        verdicts = judge(case, expected)
        if any(e > bar for e, bar in verdicts):
            ill_conditioned += 1
            for (e, bar), moved in zip(verdicts, sensitivities(case, expected), strict=True):
                assert e <= max(bar, 2 * moved), f"seed {seed}"
    print(f"{name}: {count} cases, {ill_conditioned} ill-conditioned")
