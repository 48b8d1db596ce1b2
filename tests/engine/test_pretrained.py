import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torchvision.models.vgg import cfgs, make_layers

from crowdops.data.errors import InputError
from crowdops.models import CSRNet, SPCANet
from crowdops.models.pretrained import load_trunk, read_vgg16
from crowdops.models.slimming import Layer, slim


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def vgg16(batch_norm):
    """torchvision's layers up to conv4_3, with random weights."""
    features = make_layers(cfgs["D"][:13], batch_norm).eval()
    for layer in features:
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.running_var):
                values.uniform_(0.5, 1.5)
            layer.running_mean.normal_(std=0.1)
    return features


@pytest.mark.parametrize(
    ("architecture", "batch_norm", "name", "rescale"),
    [
        (SPCANet, False, "vgg.safetensors", False),
        (SPCANet, True, "vgg.pth", False),
        (CSRNet, True, "vgg.safetensors", False),
        (CSRNet, False, "vgg.pth", True),
    ],
)
def test_a_full_trunk_computes_vgg16_up_to_one_factor(tmp_path, architecture, batch_norm, name, rescale):
    features, model = vgg16(batch_norm), architecture().eval()
    (torch.save if name.endswith(".pth") else save_file)(features.state_dict(prefix="features."), tmp_path / name)
    calibration, images = torch.randn(2, 2, 3, 32, 32)
    load_trunk(model, read_vgg16(str(tmp_path / name)), [calibration], rescale)
    expected, actual = features(images), model.trunk(images)
    factor = actual.sum() / expected.sum() if architecture is SPCANet or rescale else 1
    assert (actual / factor - expected).norm() < 1e-4 * expected.norm()
    # The norms hold the calibration batch's statistics, so training starts from the same function.
    before = model.trunk(calibration)
    assert (model.trunk.train()(calibration) - before).norm() < 1e-3 * before.norm()


def test_slimming_recovers_a_narrow_network_hidden_in_a_wide_one():
    first = Layer(torch.randn(4, 3, 3, 3), torch.randn(4), True)
    # Scaled copies of four channels, which the next layer reads in any mixture.
    gains = torch.rand(16) + 0.5
    wide = [
        Layer(first.weight.repeat(4, 1, 1, 1) * gains[:, None, None, None], first.bias.repeat(4) * gains, True),
        Layer(torch.randn(5, 16, 3, 3), torch.randn(5), False),
    ]
    narrow = slim(wide, [4, 5], list(torch.randn(2, 4, 3, 24, 24)))
    expected = actual = torch.randn(1, 3, 24, 24)
    for teacher, student in zip(wide, narrow, strict=True):
        expected, actual = teacher.activate(teacher.convolve(expected)), student.activate(student.convolve(actual))
    assert narrow[0].weight.shape == (4, 3, 3, 3)
    assert (actual - expected).norm() < 0.01 * expected.norm()  # The ridge shrinks each layer by about 0.1%.


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


def test_wrong_weights_are_refused_and_never_unpickled(tmp_path):
    torch.save(Planted(tmp_path / "ran"), tmp_path / "code.pth")
    torch.save({"conv1.weight": torch.ones(1, 1, 1, 1)}, tmp_path / "resnet.pth")
    for name in ("code.pth", "resnet.pth", "absent.pth"):
        with pytest.raises(InputError, match=name):
            read_vgg16(str(tmp_path / name))
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="cannot fill a trunk"):
        load_trunk(CSRNet(width=0.1), [(torch.ones(64, 3, 3, 3), torch.ones(64))], [torch.ones(1, 3, 8, 8)])


def test_a_failed_download_says_what_to_do(monkeypatch):
    def offline(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(InputError, match=r"timm/vgg16.tv_in1k: .* a file of VGG16 weights"):
        read_vgg16("timm/vgg16.tv_in1k")
