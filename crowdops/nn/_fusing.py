"""When a fused operator may stand in for the modules that it would otherwise call."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _torch_module

Sizes = tuple[int, ...]


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether `module` is exactly a `kind`, and nobody would notice that it was not called."""
    watched = _torch_module._global_forward_hooks or _torch_module._global_forward_pre_hooks
    return type(module) is kind and not (watched or has_hooks(module) or "forward" in module.__dict__)


def is_plain_conv(module: Any, kernel: Sizes, padding: Sizes, stride: Sizes = (1, 1), dilation: Sizes = (1, 1)) -> bool:
    """Whether `module` is a plain, dense, zero-padded convolution of this geometry."""
    return (
        is_plain(module, nn.Conv2d if len(kernel) == 2 else nn.Conv1d)
        and (module.kernel_size, module.padding, module.stride, module.dilation) == (kernel, padding, stride, dilation)
        and (module.groups, module.padding_mode) == (1, "zeros")
    )


def is_plain_norm(module: Any) -> bool:
    """Whether `module` is a plain, affine `BatchNorm2d`, with all of its running statistics or none."""
    if not is_plain(module, nn.BatchNorm2d) or module.bias is None:
        return False
    tracked = [buffer is not None for buffer in module._buffers.values()]
    return all(tracked) or not any(tracked)
