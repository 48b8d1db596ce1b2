import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from crowdops.data.errors import InputError
from crowdops.engine import export
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.models.base import CountSettings

from ..data.synthetic import crowd
from . import tiny


@pytest.mark.parametrize("architecture", [SPCANet, MGANet, CSRNet])
def test_onnx_runtime_repeats_the_counts_at_any_size(tmp_path, architecture):
    model, path = tiny.model(architecture), tmp_path / "model.onnx"
    model.settings = CountSettings((0.1, 0.2, 0.3), (0.3, 0.2, 0.4), tile=176, margin=16)
    export.export_onnx(model, path)
    onnx.checker.check_model(path)
    assert [(opset.domain, opset.version) for opset in onnx.load(path).opset_import] == [("", 18)]
    assert b"crowdops/" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["crowdops"])["stride"] == model.stride
    for size in ((5, 7), (17, 23), (29, 31), (64, 64), (333, 170), (177, 464)):
        photos = [np.array(crowd(size, seed=seed)[0]) for seed in range(3)]
        density, counts = session.run(None, {"images": np.stack(photos).transpose(0, 3, 1, 2) / np.float32(255)})
        expected = torch.stack([model.count(photo).density for photo in photos])
        torch.testing.assert_close(torch.from_numpy(density[:, 0]), expected, rtol=1e-4, atol=1e-5)
        assert counts == pytest.approx(expected.sum((1, 2)).numpy(), rel=1e-4)


def test_export_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"crowdops\[onnx\]"):
        export.export_onnx(tiny.model(), tmp_path / "model.onnx")
