"""A case for each operator, of any size. All take (n, c, h, w) first."""

import torch
from torch.func import functional_call

import crowdops
from crowdops import ops

from .harness import LOOSE_FP32, Case


def pair(value):
    return value if isinstance(value, tuple) else (value, value)


def deform(
    n, c, h, w, out=8, kernel=3, stride=1, padding=1, dilation=1, groups=1, offset_groups=1, mask=True, bias=True
):
    (kh, kw), geometry = pair(kernel), (stride, padding, dilation)
    size = [
        (side + 2 * p - d * (k - 1) - 1) // s + 1
        for side, k, s, p, d in zip((h, w), (kh, kw), *map(pair, geometry), strict=True)
    ]
    samples = offset_groups * kh * kw
    inputs = [
        torch.randn(n, c, h, w),
        1.5 * torch.randn(n, 2 * samples, *size),
        torch.randn(out, c // groups, kh, kw) / (c // groups * kh * kw) ** 0.5,
        torch.randn(out) if bias else None,
        torch.rand(n, samples, *size) if mask else None,
    ]
    return Case(lambda x, o, weight, b, m: crowdops.deform_conv2d(x, o, weight, b, *geometry, m), inputs)


def depthwise(n, c, h, w, **options):
    return deform(n, c, h, w, out=c, groups=c, **options)


def nd_conv(n, c, h, w, out=8, stride=1, padding=2, dilation=2, form="parallelogram", bias=True):
    """The offsets stay clear of zero, where a sample changes its cell and the slope jumps."""
    inputs = [
        torch.randn(n, c, h, w),
        0.1 * torch.randn(18, c, 3, 3) / (9 * c) ** 0.5,
        (0.7 + 0.3 * torch.rand(18)) * torch.randn(18).sign(),
        torch.randn(out, c, 3, 3) / (9 * c) ** 0.5,
        torch.randn(out) if bias else None,
    ]
    return Case(lambda *tensors: ops.nd_conv2d(*tensors, stride, padding, dilation, form), inputs)


def nd_loss(n, c, h, w, form="parallelogram", reduction="sum"):
    return Case(lambda offset: crowdops.nd_loss(offset, form, reduction), [torch.randn(n, 18, h, w)])


def eca(n, c, h, w, taps=3, bias=True):
    x = torch.randn(n, c, h, w) + torch.randn(n, c, 1, 1) / 2 + 0.5
    return Case(crowdops.eca, [x, torch.randn(1, 1, taps) / 2, torch.randn(1) if bias else None])


def strip_pool(n, c, h, w):
    return Case(crowdops.strip_pool, [torch.randn(n, c, h, w)])


def _images(n, c, h, w):
    x = torch.rand(n, c, h, w)
    return [x, 0.6 * x + 0.3 * torch.rand(n, c, h, w)]


def ssim(n, c, h, w, loss=False, reduction="none", **options):
    function = crowdops.ssim_loss if loss else crowdops.ssim
    scale = n * c * h * w if reduction != "none" else 1  # keeps a mean's gradient out of fp16's subnormal range

    def run(x, y):
        return scale * function(x, y, data_range=1, reduction=reduction, **options)

    return Case(run, _images(n, c, h, w), LOOSE_FP32)


def counting_loss(n, c, h, w, **options):
    alpha = c * h * w / 10  # so that all three terms weigh in
    return Case(
        lambda x, y: crowdops.counting_loss(x, y, alpha, 0.3, data_range=1, **options), _images(n, c, h, w), LOOSE_FP32
    )


def mfg_head(n, c, h, w, logits=2.0):
    """`logits` is about the spread of F Fᵀ."""
    x = torch.randn(n, c, h, w) * (logits / (h * w)) ** 0.5
    gate_weight, weight = torch.randn(2, 1, c, 1, 1) * (h * w / logits / c) ** 0.5  # for dot products of about 1
    parameters = [gate_weight, torch.randn(1), torch.tensor([0.7]), weight, torch.randn(1)]
    return Case(ops.mfg_head, [x, *parameters])


def module(layer, x, **options):
    """A case whose inputs are x and the parameters of `layer`, and whose results include its buffers."""
    names = [name for name, _ in layer.named_parameters()]

    copies = {}  # by device, so that a captured graph holds no copy from the host

    def run(x, *parameters):
        if x.device not in copies:
            copies[x.device] = {name: value.to(x.device) for name, value in layer.named_buffers()}
        buffers = {
            name: value.to(parameters[0].dtype if value.is_floating_point() else value.dtype, copy=True)
            for name, value in copies[x.device].items()
        }
        y = functional_call(layer, {**dict(zip(names, parameters, strict=True)), **buffers}, (x,))
        return y, *buffers.values()

    return Case(run, [x, *(p.detach() for p in layer.parameters())], **options)


def randomise_norms(layer):
    for norm in layer.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            channels = norm.num_features
            norm.weight.data = (0.5 + 0.5 * torch.rand(channels)) * torch.randn(channels).sign()
            norm.bias.data = torch.randn(channels) / 2
            if norm.running_mean is not None:  # values that every dtype holds exactly
                norm.running_mean = (torch.randn(channels) * 16).round() / 64
                norm.running_var = (1 + torch.rand(channels)).bfloat16().float()
    return layer


def norm_act(n, c, h, w, training=True, pool=False, **options):
    layer = crowdops.nn.ConvNormAct(torch.nn.Identity(), torch.nn.BatchNorm2d(c, **options), pool)
    return module(randomise_norms(layer).train(training), torch.randn(n, c, h, w) + torch.randn(c, 1, 1))


def bias_act(n, c, h, w, pool=True):
    return Case(lambda x, bias: ops.norm_act(x, bias, pool), [torch.randn(n, c, h, w), torch.randn(c)])


def strip_block(n, c, h, w, training=True, pool_size=(5, 3), clear=True):
    """With `clear`, each channel is on or off at every pixel, far from the kinks of the ReLUs."""
    layer = randomise_norms(crowdops.nn.StripPooling(max(c, 4), pool_size)).train(training)
    for _, norm in layer.children() if clear else ():
        norm.bias.data = torch.where(torch.arange(norm.num_features) % 3 == 2, -3.0, 3.0)
        norm.weight.data /= 2
        norm.running_var *= 16
    case = module(layer, torch.randn(n, max(c, 4), h, w) / 4, fp32_bar=LOOSE_FP32)
    case.rounds_inside = True
    return case


OPERATORS = {
    build.__name__: build
    for build in (
        deform,
        depthwise,
        nd_conv,
        nd_loss,
        eca,
        strip_pool,
        ssim,
        counting_loss,
        mfg_head,
        norm_act,
        bias_act,
        strip_block,
    )
}
