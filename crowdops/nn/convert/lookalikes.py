"""Recognises a foreign layer by its parts, and builds ours around the same parameters."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...reference.strip_block import LAYERS
from .._fusing import has_hooks
from ..deform_conv2d import DeformConv2d
from ..eca import ECA
from ..strip_block import StripPooling
from .probe import Mismatch, require_same_function

STATE_HOOKS = "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"
STATE_METHODS = "state_dict", "_save_to_state_dict", "_load_from_state_dict", "get_extra_state"


def recognise(module: Any) -> nn.Module | None:
    """Our layer for `module`, or None if it resembles none. Raises `Mismatch` if it only resembles one."""
    if isinstance(module, (DeformConv2d, ECA, StripPooling)):
        return None
    name = type(module).__name__.lower().replace("_", "")
    # A model that holds one of torchvision's layers has imported it.
    known = getattr(sys.modules.get("torchvision.ops"), "DeformConv2d", None)
    if known is not None and isinstance(module, known):
        if type(module).forward is not known.forward:
            raise Mismatch("it has another forward than torchvision's DeformConv2d")
        return _stand_in(module, _deform_conv2d)
    if "deformconv" in name and next(module.parameters(recurse=False), None) is not None:
        raise Mismatch("it is not torchvision's DeformConv2d")
    if all(layer in module._modules for layer in LAYERS) or "strippool" in name:
        return _checked(module, _strip_pooling, lambda: module.conv1_1[0].in_channels)
    if any(isinstance(child, nn.Conv1d) and child.in_channels == 1 for child in module.children()):
        return _checked(module, _eca, lambda: _declared_channels(module))
    return None


def _deform_conv2d(old: Any) -> nn.Module:
    geometry = old.kernel_size, old.stride, old.padding, old.dilation, old.groups
    new = DeformConv2d(old.in_channels, old.out_channels, *geometry)
    new.weight, new.bias = old.weight, old.bias
    return new


def _eca(old: Any) -> nn.Module:
    conv = old._modules.get("conv")
    if type(conv) is not nn.Conv1d:
        raise Mismatch("it has no plain Conv1d named conv")
    if conv.padding_mode != "zeros":
        raise Mismatch(f"its padding is {conv.padding_mode}, and our kernel pads with zeros")
    new = ECA(1, conv.kernel_size[0])
    new.conv = conv
    return new


def _strip_pooling(old: Any) -> nn.Module:
    for name in LAYERS:
        layer = old._modules.get(name)
        if type(layer) is not nn.Sequential or [type(part) for part in layer][:2] != [nn.Conv2d, nn.BatchNorm2d]:
            raise Mismatch(f"it has no Sequential {name} that begins with a plain Conv2d and BatchNorm2d")
    new = StripPooling(old.conv1_1[0].in_channels, _pool_size(old))
    new._modules.clear()
    for name, layer in old._modules.items():  # in their order, by which an optimiser numbers its saved state
        if name in LAYERS:
            new.add_module(name, nn.Sequential(layer[0], layer[1]))
            new.get_submodule(name).training = layer.training
    return new


def _pool_size(block: Any) -> tuple[int, int]:
    """A guess, which the probe confirms."""
    sizes: list[Any] = [pool.output_size for pool in block.children() if isinstance(pool, nn.AdaptiveAvgPool2d)]
    sizes = [(size, size) if isinstance(size, int) else size for size in sizes]
    sides = [height for height, width in sizes if height == width]
    return (sides[0], sides[1]) if len(sides) == 2 else getattr(block, "pool_size", (20, 12))


def _declared_channels(module: nn.Module) -> int:
    """Most ECA modules take any number of channels; the others keep theirs in an attribute."""
    declared = (value for name, value in vars(module).items() if "channel" in name and isinstance(value, int))
    return next(declared, 24)


def _checked(old: nn.Module, build: Callable[[Any], nn.Module], channels: Callable[[], int]) -> nn.Module:
    new = _stand_in(old, build)
    if len(inspect.signature(old.forward).parameters) != 1:
        raise Mismatch("its forward takes more than one argument")
    require_same_function(old, new, channels())
    return new


def _stand_in(old: nn.Module, build: Callable[[Any], nn.Module]) -> nn.Module:
    """`build(old)`, provided that nothing attached to `old` would get lost."""
    for name, part in old.named_modules():
        subject = f"its part {name}" if name else "it"
        if has_hooks(part) or any(getattr(part, hooks) for hooks in STATE_HOOKS):
            raise Mismatch(f"{subject} has hooks")
        if "forward" in vars(part) or part._compiled_call_impl is not None:
            raise Mismatch(f"{subject} has had its forward replaced or compiled")
    if any(getattr(type(old), method) is not getattr(nn.Module, method) for method in STATE_METHODS):
        raise Mismatch("it saves or loads its state in its own way")
    try:
        with torch.device("meta"):  # allocates nothing, and draws no random numbers
            new = build(old)
    except (TypeError, ValueError) as error:
        raise Mismatch(f"ours refuses its settings: {error}") from error
    theirs, ours = _tensors(old), _tensors(new)
    if theirs != ours:
        odd = sorted({name for name, _ in set(theirs) ^ set(ours)})
        raise Mismatch(f"its parameters and buffers are not those of ours ({', '.join(odd) or 'in another order'})")
    new.training = old.training
    for name, value in vars(old).items():  # such as `k_size`, which the code around it may read
        if not hasattr(new, name):
            setattr(new, name, value)
    return new


def _tensors(module: nn.Module) -> list[tuple[str, int]]:
    named = *module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)
    return [(name, id(tensor)) for name, tensor in named]
