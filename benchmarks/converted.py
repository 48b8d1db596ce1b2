"""Foreign layers before and after `crowdops.convert`."""

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from crowdops import convert
from crowdops.bench import cases
from crowdops.bench.case import OURS, Case, Contender
from crowdops.bench.cases import Shape

ORIGINAL = "original"


def _pair(case: Case, original: Callable[[], nn.Module], needs: str | None = None) -> Case:
    def converted() -> nn.Module:
        before = original()
        after = convert(before)
        if after is before:
            raise RuntimeError(f"convert left {type(before).__name__} alone")
        return after

    contenders = (
        Contender(OURS, converted, needs=needs),
        Contender(ORIGINAL, original, needs=needs, capturable=needs is None),
    )
    return replace(case, operator=f"converted {case.operator}", contenders=contenders, autocast=False, traffic=None)


def layers(deform: Shape, strip: Shape, eca: Shape) -> list[Case]:
    """The three kinds of layer, at these input shapes. Each is cast whole to a case's dtype."""

    def torchvision_layer() -> nn.Module:
        from torchvision.ops import DeformConv2d

        return DeformConv2d(deform[1], deform[1] // 2, 3, **cases.geometry())

    function = cases.deform_conv2d(deform, deform[1] // 2)
    module = replace(function, draw=lambda: function.draw()[:2])
    blocks = cases.strip_block(strip), cases.eca(eca)
    return [
        _pair(module, torchvision_layer, "torchvision"),
        *(_pair(case, case.contenders[1].build) for case in blocks),
    ]
