"""NDloss."""

from torch import Tensor

from .. import reference
from ..reference.nd_loss import FORMS
from . import _checks as check
from ._operator import Operator, floats
from .backend import takes_kernel

REDUCTIONS = ("sum", "mean", "none")


def nd_loss(offset: Tensor, form: str = "parallelogram", reduction: str = "sum") -> Tensor:
    """Penalises the offsets (N, 18, H, W) of a 3×3 deformable convolution for leaving a regular arrangement.

    Args:
        form: "parallelogram", "printed" or "collinear".
        reduction: the "sum" or the "mean" over all pixels, or "none" for a map (N, H, W).

    Returns:
        The loss in fp32 (fp64 for fp64 offsets).
    """
    check.maps("offset", offset)
    if offset.size(1) != 18:
        raise ValueError(f"offset must have shape (N, 18, H, W), got {tuple(offset.shape)}")
    options = check.choice("form", form, FORMS), check.choice("reduction", reduction, REDUCTIONS)
    if not takes_kernel(offset):
        return reference.nd_loss(offset, form, reduction)
    return _operator((offset,), *options)[0]


def _reference(offset: Tensor, form: int, reduction: int) -> Tensor:
    return reference.nd_loss(offset, FORMS[form], REDUCTIONS[reduction])


def _fake(offset: Tensor, form: int, reduction: int) -> list[Tensor]:
    return [floats(offset, offset.size(0), *offset.shape[2:]) if REDUCTIONS[reduction] == "none" else floats(offset)]


_operator = Operator("nd_loss", 1, _reference, _fake)
