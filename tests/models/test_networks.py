import copy

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import loadmat

import crowdops
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.models.mganet import _spread
from crowdops.nn import collect_nd_loss

from ..harness import error, kernel_calls

VARIANTS = [
    (SPCANet, {}),
    (SPCANet, {"deformable": 0, "eca": False}),
    (SPCANet, {"deformable": 6, "strip_pooling": False, "softplus": False}),
    (MGANet, {}),
    (MGANet, {"levels": 1, "spatial_attention": False}),
    (MGANet, {"levels": 0, "channel_attention": False}),
    (MGANet, {"spatial_attention": False, "channel_attention": False, "softplus": False}),
    (CSRNet, {}),
]


@pytest.mark.parametrize(("network", "options"), VARIANTS)
@pytest.mark.parametrize("size", [(1, 1), (17, 23), (64, 33)], ids=str)
def test_covers_any_image_and_uses_every_parameter(network, options, size, device):
    model, x = network(width=1 / 32, **options).to(device).eval(), torch.randn(1, 3, *size, device=device)
    density = model(x)
    assert density.shape == (1, 1, -(-size[0] // model.stride), -(-size[1] // model.stride))
    density.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert error(density, model.double()(x.double())) <= 1e-5


def test_the_papers_layers():
    with torch.device("meta"):
        spcanet, mganet, csrnet = SPCANet(), MGANet(), CSRNet()
    assert [(type(layer.conv).__name__, layer.conv.out_channels) for layer in spcanet.backend] == [
        *[("Conv2d", 512)] * 4,
        ("NDConv2d", 128),
        ("NDConv2d", 64),
    ]
    assert {layer.conv.dilation for layer in spcanet.backend} == {(2, 2)}
    assert sum(p.numel() for p in mganet.trunk.parameters()) == 14_714_688  # VGG16's convolutions
    assert sum(p.numel() for p in csrnet.parameters()) == 16_263_489


@pytest.mark.parametrize(("factor", "size"), [(2, (5, 8)), (4, (9, 14))])
def test_a_coarse_density_keeps_its_sum(factor, size):
    coarse = torch.rand(2, 1, 3, 4)
    fine = _spread(coarse, factor, torch.empty(2, 1, *size))
    assert fine.shape[2:] == size
    assert error(fine.sum((1, 2, 3)), coarse.sum((1, 2, 3))) <= 1e-6


@pytest.fixture(params=["drawn", "ShanghaiTech"])
def crops(request):
    """Four images of 96×96, and the heads in each."""
    torch.manual_seed(0)
    if request.param == "drawn":
        heads = [torch.rand(count, 2) * 96 for count in (3, 10, 25, 60)]
        return torch.randn(4, 3, 96, 96) / 4 - 30 * crowdops.density_map(heads, (96, 96), 2.0), heads
    folder, images, heads = request.getfixturevalue("shanghaitech") / "part_A/train_data", [], []
    for number in (1, 2, 3, 4):
        points = torch.tensor(
            loadmat(folder / f"ground-truth/GT_IMG_{number}.mat")["image_info"][0, 0][0, 0][0]
        ).float()
        left, top = (points.median(0).values - 48).clamp(min=0).int().tolist()
        photo = Image.open(folder / f"images/IMG_{number}.jpg").convert("RGB").crop((left, top, left + 96, top + 96))
        images.append(torch.tensor(np.asarray(photo)).permute(2, 0, 1) / 64 - 2)
        points -= torch.tensor([left, top])
        heads.append(points[((points >= 0) & (points < 96)).all(1)])
    return torch.stack(images), heads


@pytest.mark.parametrize(
    ("network", "operators"),
    [
        (SPCANet, {"norm_act", "eca", "nd_conv2d", "strip_block", "counting_loss"}),
        (MGANet, {"norm_act", "mfg_head", "counting_loss"}),
    ],
)
def test_trains_through_the_kernels(network, operators, crops, device):
    model = network(width=1 if device.type == "cuda" else 1 / 16).to(device)
    images, heads = crops[0].to(device), [points.to(device) for points in crops[1]]

    def step(model, images=images):
        model.zero_grad()
        with collect_nd_loss(model) as nd:
            density = model(images)
        target = crowdops.density_map(heads, (96, 96), stride=model.stride)
        loss = crowdops.counting_loss(density, target) + 1e-3 * nd.total
        loss.backward()
        return loss.detach(), torch.cat([p.grad.flatten() for p in model.parameters()])

    with crowdops.use_reference():  # in fp32, torch's own norms round enough to flip a ReLU now and then
        expected = step(copy.deepcopy(model).double(), images.double())
        # At full width some ReLU always sits on its kink, for the kernels too.
        noise = error(step(copy.deepcopy(model))[1], expected[1]) if device.type == "cuda" else 0
    calls = set(kernel_calls(lambda: step(copy.deepcopy(model))))
    assert calls >= operators | {f"{name}_backward" for name in operators} | {"density_map"}

    optimiser = torch.optim.Adam(model.parameters(), 1e-4 if device.type == "cuda" else 3e-3)
    loss, gradient = first = step(model)
    assert error(loss, expected[0]) <= 1e-5
    assert error(gradient, expected[1]) <= max(1e-4, 10 * noise)
    for _ in range(8):
        optimiser.step()
        loss, _ = step(model)
    assert loss < 0.95 * first[0]


@pytest.mark.parametrize("network", [SPCANet, MGANet, CSRNet])
@pytest.mark.parametrize("heads", [0, 3, 500, 10**6])
def test_starts_at_half_the_mean_density_where_it_sees_nothing(network, heads):
    model = network(width=0.0625).eval()
    model.start_at(heads / 64**2)
    density = model(torch.zeros(1, 3, 64, 64))
    assert density.sum().item() == pytest.approx(heads / 2 or 1e-4 * density.numel(), rel=1e-4)


def test_start_at_refuses_what_it_cannot_set():
    with pytest.raises(ValueError, match="softplus"):
        CSRNet(width=0.0625, softplus=False).start_at(0.01)
    for density in (-1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="heads_per_pixel"):
            CSRNet(width=0.0625).start_at(density)
