import pytest
import torch

from crowdops.engine import inference
from crowdops.models import MGANet, SPCANet

from ..cases import randomise_norms
from ..harness import error


@pytest.mark.parametrize("network", [SPCANet, MGANet])
def test_gives_the_density_of_the_model_and_leaves_it_alone(network, either):
    model, x = randomise_norms(network(width=1 / 16)).to(either), torch.randn(2, 3, 40, 56, device=either)
    keys = list(model.state_dict())
    density = inference.for_inference(model, torch.float32)(x)
    assert model.training
    assert list(model.state_dict()) == keys
    assert not density.requires_grad
    assert error(density, model.eval()(x)) <= 1e-5


def test_folding_removes_the_norms_of_trunk_and_backend():
    model = SPCANet(width=1 / 16).eval()
    inference.fold_norms(model)
    assert all(layer.norm is None for layer in (*model.trunk, *model.backend))


def test_graphs_replay_on_new_data_and_their_cache_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(inference, "GRAPHS", 2)
    model = randomise_norms(SPCANet(width=1 / 8)).to(gpu).eval()
    run = inference.for_inference(model, patience=2)
    images = [torch.randn(1, 3, 64, width, device=gpu) for width in (64, 72, 80, 64) for _ in range(5)]
    for x, density in [(x, run(x)) for x in images]:
        assert error(density, model(x)) <= 3e-2
    assert len(run._graphs) == 2
