"""When a fused operator may stand in for the modules that it would otherwise call."""

from typing import Any

from torch import nn
from torch.nn.modules import module as _torch_module


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether `module` is exactly a `kind`, and nobody would notice that it was not called."""
    return type(module) is kind and not (
        has_hooks(module) or _torch_module._global_forward_hooks or _torch_module._global_forward_pre_hooks
    )


def is_plain_norm(module: Any) -> bool:
    return is_plain(module, nn.BatchNorm2d) and module.bias is not None
