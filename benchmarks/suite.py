"""Which cases run on a GPU, and the reduced set for a CPU. Groups come in the order of their importance."""

import random
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product

from crowdops.bench import cases
from crowdops.bench.case import DTYPES, LAYOUTS, Case, Contender
from crowdops.bench.cases import Shape
from crowdops.bench.quick import as_usual
from crowdops.models import MGANet, SPCANet

from . import converted, floors, rivals
from .networks import network

GROUPS = "operators", "networks", "drop-in", "convert", "random", "grid"
PHOTO = 768, 1024
LARGEST_DEFORM = (1, 512, 256, 384), 128
DEFORM = [
    *(
        ((n, before, *size), after)
        for n, size in ((4, (50, 50)), (1, (96, 128)))
        for before, after in ((128, 64), (512, 128), (512, 512))
    ),
    LARGEST_DEFORM,
    ((16, 256, 64, 64), 256),
]
SHAPES: dict[Callable[[Shape], Case], list[Shape]] = {
    cases.nd_loss: [(4, 18, 50, 50), (16, 18, 256, 384)],
    cases.eca: [(4, 512, 50, 50), (1, 512, 96, 128), (8, 512, 96, 128)],
    cases.strip_pool: [(4, 64, 50, 50), (8, 512, 96, 128)],
    cases.strip_block: [(4, 64, 50, 50), (1, 64, 96, 128), (8, 512, 96, 128)],
    cases.counting_loss: [(1, 1, 192, 256)],
    cases.mfg_head: [(1, 256, 192, 256)],
    cases.norm_act: [(4, 64, 400, 400)],
}
SSIM_SHAPES = [(1, 1, 192, 256), (1, 3, 1080, 1920), (5, 5, 1080, 1920)]


def suite(device_type: str, seed: int) -> dict[str, list[Case]]:
    """The cases of each group. A case holds no tensor until it is run."""
    return _gpu_suite(seed) if device_type == "cuda" else _cpu_suite()


def select(device_type: str, seed: int, groups: Iterable[str], words: str) -> list[Case]:
    """The cases of `groups` whose names contain all the `words`."""
    grouped = suite(device_type, seed)
    chosen = [case for group in groups for case in grouped.get(group, [])]
    return [case for case in chosen if all(word in case.name for word in words.split())]


def _gpu_suite(seed: int) -> dict[str, list[Case]]:
    deform = [_deform(shape, after) for shape, after in DEFORM]
    named = [
        *deform,
        *(_ssim(shape, padding) for shape in SSIM_SHAPES for padding in ("same", "valid")),
        *(_with_compile(make(shape)) for make, shapes in SHAPES.items() for shape in shapes),
        _with_compile(cases.nd_conv2d((4, 512, 50, 50), 128)),
    ]
    density = _with_compile(cases.density_map(1000, PHOTO))
    groups = {
        "operators": [density, *_both_directions(as_usual(case, on_gpu=True) for case in named)],
        "networks": _networks((4, 3, 400, 400), (1, 3, *PHOTO), "bf16", "channels_last"),
        "drop-in": deform,
        "convert": _variants(converted.layers((4, 128, 50, 50), (4, 64, 50, 50), (4, 512, 50, 50)), DTYPES),
        "random": _random_cases(random.Random(seed)),
    }
    taken = {case.name for group in groups.values() for case in group}
    groups["grid"] = [case for case in _variants(named, ("fp32", "bf16")) if case.name not in taken]
    groups["grid"] += _networks((4, 3, 400, 400), (1, 3, *PHOTO), "fp32", "nchw")
    return groups


def _cpu_suite() -> dict[str, list[Case]]:
    """fp32 and NCHW at the smaller shapes, without `torch.compile` and the rivals that are written for a GPU."""
    named = [
        cases.deform_conv2d((4, 512, 50, 50), 128),
        cases.deform_conv2d((1, 512, 96, 128), 128),
        cases.nd_conv2d((1, 128, 50, 50), 64),
        *(make(SHAPES[make][0]) for make in (cases.nd_loss, cases.eca, cases.strip_pool, cases.strip_block)),
        cases.norm_act((1, 64, 200, 200)),
        cases.mfg_head((1, 256, 96, 128)),
        cases.ssim((1, 1, 192, 256)),
        cases.ssim((1, 3, 384, 512)),
        cases.counting_loss((1, 1, 192, 256)),
    ]
    networks = _networks((1, 3, 128, 128), (1, 3, 192, 256), "fp32", "nchw")
    return {
        "operators": [
            *_both_directions(as_usual(case, on_gpu=False) for case in named),
            _adding(cases.density_map(1000, PHOTO), rivals.scipy_per_head(PHOTO)),
        ],
        "networks": [replace(case, contenders=case.contenders[:2]) for case in networks],
        "convert": _variants(converted.layers((1, 64, 25, 25), (2, 64, 50, 50), (4, 512, 50, 50)), DTYPES),
    }


def _adding(case: Case, *contenders: Contender) -> Case:
    return replace(case, contenders=(*case.contenders, *contenders))


def _with_compile(case: Case) -> Case:
    return _adding(case, rivals.compiled(case.contenders[1]))


def _deform(shape: Shape, after: int, stride: int = 1, dilation: int = 2, groups: int = 1) -> Case:
    case, geometry = cases.deform_conv2d(shape, after, stride, dilation, groups), cases.geometry(stride, dilation)
    return _with_compile(_adding(case, rivals.deformops(geometry), floors.ordinary_convolution(geometry)))


def _ssim(shape: Shape, padding: str) -> Case:
    return _with_compile(_adding(cases.ssim(shape, padding), *rivals.ssim_kernels(padding)))


def _networks(crops: Shape, photo: Shape, dtype: str, layout: str) -> list[Case]:
    return [
        network(kind, shape, training=training, dtype=dtype, layout=layout)
        for kind in (SPCANet, MGANet)
        for training, shape in ((True, crops), (False, photo))
    ]


def _both_directions(chosen: Iterable[Case]) -> list[Case]:
    return [replace(case, backward=backward) for case, backward in product(chosen, (True, False))]


def _variants(chosen: Iterable[Case], dtypes: Iterable[str]) -> list[Case]:
    return _both_directions(
        replace(case, dtype=dtype, layout=layout) for case, dtype, layout in product(chosen, dtypes, LAYOUTS)
    )


def _random_cases(draw: random.Random) -> list[Case]:
    """Odd sizes, prime batches, awkward widths, and grouped and depthwise convolutions."""

    def shape(channels: int, longest: int = 131) -> Shape:
        height, width = (draw.randrange(13, longest, 2) for _ in range(2))
        return draw.choice((1, 2, 3, 5, 7, 11)), channels, height, width

    def width() -> int:
        return draw.choice((12, 20, 36, 48, 64, 100, 128, 252))

    drawn = []
    for round in range(3):
        channels = width()
        drawn += [
            _deform(shape(width()), width(), draw.choice((1, 2)), draw.choice((1, 2, 3))),
            _deform(shape(channels), channels, groups=4 if round == 0 else channels),
            _ssim(shape(draw.choice((1, 3)), 601), draw.choice(("same", "valid"))),
        ]
        others = [
            cases.nd_conv2d(shape(width()), width()),
            cases.nd_loss(shape(18)),
            cases.counting_loss(shape(1, 301)),
            *(make(shape(width())) for make in (cases.eca, cases.strip_pool, cases.strip_block)),
            *(make(shape(width())) for make in (cases.norm_act, cases.mfg_head)),
        ]
        drawn += map(_with_compile, others)
    varied = [
        replace(
            case, dtype=draw.choice(("fp32", "bf16")), layout=draw.choice(list(LAYOUTS)), backward=draw.random() < 0.7
        )
        for case in drawn
    ]
    return [*varied, _with_compile(cases.density_map(draw.randrange(5, 5000), shape(1, 1501)[2:]))]
