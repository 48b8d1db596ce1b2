import errno
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import crowdops
from crowdops.data.errors import InputError
from crowdops.engine.checkpoint import save
from crowdops.models import CSRNet, MGANet, SPCANet
from crowdops.models.base import CountSettings

from ..data.synthetic import crowd
from . import tiny


@pytest.fixture
def path(tmp_path):
    save(tiny.model(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def rewrite(path, **fields):
    with safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["crowdops"]) | fields
    state = {name: value.clone() for name, value in load_file(path).items()}
    save_file(state, path, {"crowdops": json.dumps(description)})


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [(SPCANet, {"deformable": 1, "eca": False}), (MGANet, {"levels": 1}), (CSRNet, {"softplus": False})],
)
def test_a_checkpoint_repeats_its_model(tmp_path, architecture, arguments):
    model = tiny.model(architecture, **arguments)
    model.settings = CountSettings((0.1, 0.2, 0.3), (1.0, 2.0, 3.0), scale=1.5, max_short_side=90, tile=64, margin=16)
    save(model, tmp_path / "model.safetensors")
    random_state = torch.get_rng_state()
    loaded = crowdops.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(loaded), loaded.arguments, loaded.settings) == (architecture, model.arguments, model.settings)
    assert not loaded.training
    assert torch.equal(loaded.count(crowd()[0]).density, model.count(crowd()[0]).density)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "no such checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:-100]), "not a valid crowdops checkpoint"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"\x01\x02\x03\x04"), "checksum"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "not a valid crowdops checkpoint"),
        (lambda path: save_file({"a": torch.ones(1)}, path), "describes no model"),
        (lambda path: rewrite(path, format_version=2), "format version 2.*upgrade"),
        (lambda path: rewrite(path, arguments={"width": 1000}), "width 1000 does not fit"),
        (lambda path: rewrite(path, architecture="csrnet", arguments={"width": tiny.WIDTH}), "tensor .* does not fit"),
        (lambda path: rewrite(path, settings={}), "'mean' is missing"),
    ],
)
def test_a_damaged_checkpoint_is_named_with_its_cause(path, damage, cause):
    damage(path)
    with pytest.raises(InputError, match=f"model.safetensors: .*{cause}"):
        crowdops.load(path)


def test_a_full_disk_leaves_the_earlier_checkpoint(path, monkeypatch):
    before, write_bytes = path.read_bytes(), Path.write_bytes

    def fill_up(self, data):
        write_bytes(self, data[:1000])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match=r"No space left on device: .*/model.safetensors"):
        save(tiny.model(CSRNet), path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
