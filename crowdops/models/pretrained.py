"""Start a model's trunk from VGG16 weights, with or without BatchNorm on either side and at any width up to 1."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from crowdops.data.errors import InputError, reading
from crowdops.models.base import DensityModel
from crowdops.models.slimming import Layer, slim
from crowdops.nn import ConvNormAct

DEFAULT_TRUNK = "timm/vgg16.tv_in1k"
MEAN_DEVIATION = 0.3
VGG16_WIDTHS = (64, 64, 128, 128, 256, 256, 256, 512, 512, 512, 512, 512, 512)


def read_vgg16(source: str) -> list[tuple[Tensor, Tensor]]:
    """The weights and biases of VGG16's convolutions, with any norms folded in.

    `source` is a Hugging Face repository, or a safetensors or PyTorch file with torchvision's key names.
    """
    path = Path(source)
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not _is_weights_name(source):
        path = _download(source)
    with reading(source, "file of VGG16 weights"):
        state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        state = {key: value.float() for key, value in state.items() if key.startswith("features.")}
        indices = sorted(int(key.split(".")[1]) for key, value in state.items() if value.dim() == 4)
        convolutions = []
        for index in indices:
            weight, bias, norm = state[f"features.{index}.weight"], state[f"features.{index}.bias"], index + 1
            if f"features.{norm}.running_var" in state:
                mean, variance, gain, shift = (
                    state[f"features.{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")
                )
                weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, mean, variance, 1e-5, gain, shift)
            convolutions.append((weight.detach(), bias.detach()))
        widths = tuple(len(weight) for weight, _ in convolutions)
        if not widths or widths != VGG16_WIDTHS[: len(widths)]:
            raise ValueError(f"its features.N.weight have the widths {list(widths)}")
    return convolutions


@torch.no_grad()
def load_trunk(
    model: DensityModel, convolutions: Sequence[tuple[Tensor, Tensor]], batches: Sequence[Tensor], rescale: bool = False
) -> None:
    """Make `model.trunk` compute what `convolutions` do, as nearly as its width allows.

    `batches` are a few dozen normalised training crops in all. They set the norms' statistics, and which channels a
    narrow trunk keeps. A layer with a norm, and with `rescale` any layer, is scaled to a mean deviation of 0.3.
    """
    blocks = cast(list[ConvNormAct], list(model.trunk))
    widths = [block.conv.out_channels for block in blocks]
    available = [len(weight) for weight, _ in convolutions[: len(blocks)]]
    if len(available) < len(widths) or any(width > most for width, most in zip(widths, available, strict=True)):
        raise InputError(f"pretrained weights of widths {available} cannot fill a trunk of widths {widths}")
    device = batches[0].device
    layers = [
        Layer(weight.to(device), bias.to(device), block.pool)
        for (weight, bias), block in zip(convolutions, blocks, strict=False)
    ]
    if widths != available:
        layers = slim(layers, widths, batches)
    factor = 1.0  # The trunk's activations over those of `layers`.
    for block, layer in zip(blocks, layers, strict=True):
        outputs = [layer.convolve(x) for x in batches]
        if block.norm is None:
            before = factor
            if rescale:
                factor = MEAN_DEVIATION / _moments(outputs)[1].sqrt().mean().item()
            block.conv.weight.copy_(layer.weight * (factor / before))
            block.conv.bias.copy_(layer.bias * factor)
        else:
            factor = _calibrate(block.conv, block.norm, layer, outputs, factor)
        batches = [layer.activate(output) for output in outputs]


def _moments(outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, over batches of one shape."""
    means = torch.stack([output.mean((0, 2, 3)) for output in outputs])
    variances = torch.stack([output.var((0, 2, 3), correction=0) for output in outputs])
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


def _calibrate(conv: nn.Conv2d, norm: nn.Module, layer: Layer, outputs: Sequence[Tensor], factor: float) -> float:
    """Set `conv` and `norm` to give `layer`'s outputs times a new factor, which is returned."""
    assert isinstance(norm, nn.BatchNorm2d) and norm.running_mean is not None and norm.running_var is not None
    mean, variance = _moments(outputs)
    # The norm undoes a filter's length, which so only sets its effective learning rate. Give all the same.
    length = layer.weight.flatten(1).norm(dim=1).clamp(min=1e-6)
    conv.weight.copy_(layer.weight / length[:, None, None, None])
    norm.running_mean.copy_((mean - layer.bias) * factor / length)
    norm.running_var.copy_(variance * (factor / length) ** 2)
    deviation = (norm.running_var + norm.eps).sqrt() * length / factor
    factor = MEAN_DEVIATION / deviation.mean().item()
    norm.weight.copy_(deviation * factor)
    norm.bias.copy_(mean * factor)
    return factor


def _is_weights_name(name: str) -> bool:
    return name.endswith((".safetensors", ".pth", ".pt", ".bin"))


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises its own, its HTTP library's and the system's errors.
        raise InputError(
            f"{repository}: no such file, and no download from huggingface.co ({type(error).__name__}); "
            "give --pretrained a file of VGG16 weights, or 'none'"
        ) from error
