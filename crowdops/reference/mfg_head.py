"""MGANet's multi-feature guidance: spatial and channel attention, then a 1×1 convolution to a density."""

import torch
from torch import Tensor

from ._tensors import like, no_autocast, widen


def spatial_attention(x: Tensor, logit: Tensor) -> Tensor:
    return x * logit.sigmoid()


def _affinity(features: Tensor) -> Tensor:
    return torch.softmax(features @ features.transpose(1, 2), -1)


def channel_attention(x: Tensor, gamma: Tensor) -> Tensor:
    with no_autocast(x):
        features = widen(x).flatten(2)
        return like((gamma * (_affinity(features) @ features) + features).view(x.shape), x)


def mfg_head(x: Tensor, gate_weight: Tensor, gate_bias: Tensor, gamma: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv1x1(spatial_attention + channel_attention)`, with the convolution pulled through both attentions."""
    with no_autocast(x):
        features = widen(x).flatten(2)
        gate_weight, gate_bias, gamma, weight, bias = (
            p.to(features.dtype).reshape(1, 1, -1) for p in (gate_weight, gate_bias, gamma, weight, bias)
        )
        mixed = weight + gamma * (weight @ _affinity(features))
        filters = torch.cat(torch.broadcast_tensors(gate_weight, weight, mixed), 1)
        logit, plain, channel = (filters @ features).split(1, 1)
        density = spatial_attention(plain, logit + gate_bias) + channel + bias
        return density.view(x.size(0), 1, x.size(2), x.size(3))
