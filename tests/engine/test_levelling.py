import math
from dataclasses import replace

import pytest
import torch

from crowdops.data.datasets import hold_back, read_dataset
from crowdops.engine.counter import Counter
from crowdops.engine.evaluate import evaluate
from crowdops.engine.levelling import FEWEST_PHOTOS, LARGEST_FACTOR, level
from crowdops.engine.metrics import Metrics
from crowdops.engine.recipes import FAST
from crowdops.engine.train import train
from crowdops.models import CSRNet, MGANet, SPCANet

from ..data.synthetic import write_shanghaitech
from . import tiny


@pytest.fixture(scope="module")
def crowds(tmp_path_factory):
    root = tmp_path_factory.mktemp("crowds")
    write_shanghaitech(root, train=24)
    return root


@pytest.fixture(scope="module")
def samples(crowds):
    return read_dataset(crowds, "train")


def counted_over_true(model, samples):
    scores = evaluate(Counter(model), samples)
    return sum(score.predicted for score in scores) / sum(score.true for score in scores)


def off_by(factor, architecture=CSRNet):
    """A model that counts about `factor` times the photos' mean of 23 heads."""
    torch.manual_seed(0)
    model = architecture(width=tiny.WIDTH).eval()
    model.start_at(2 * factor * 23 / (64 * 80))
    with torch.no_grad():
        model.last_layer().weight.mul_(0.01)
    return model


@pytest.mark.parametrize("architecture", [SPCANet, MGANet, CSRNet])
@pytest.mark.parametrize("factor", [0.85, 1.2])
def test_the_counts_then_add_up_to_the_heads(samples, architecture, factor):
    model = off_by(factor, architecture)
    assert abs(counted_over_true(model, samples) - 1) > 0.05
    level(model, samples)
    assert counted_over_true(model, samples) == pytest.approx(1, abs=0.01)


def test_a_model_that_is_far_off_moves_only_so_far(samples):
    assert level(off_by(0.001), samples) == pytest.approx(math.log(LARGEST_FACTOR), rel=0.01)


def test_few_photos_empty_photos_and_a_dead_model_change_nothing(samples):
    model = off_by(1.2)
    before = model.head.bias.clone()
    assert level(model, samples[: FEWEST_PHOTOS - 1]) == level(model, samples[:1] * FEWEST_PHOTOS) == 0
    assert torch.equal(model.head.bias, before)
    torch.nn.init.constant_(model.head.bias, -1e4)
    assert level(model, samples) == 0


def test_a_model_without_a_softplus_is_left_alone(samples):
    assert level(tiny.model(CSRNet, softplus=False), samples) == 0


def test_a_run_levels_on_the_photos_it_learnt_from_and_then_scores_the_rest(crowds, samples, tmp_path):
    plans = (tiny.plan(crowds, replace(FAST, level=share), architecture="csrnet", holdout=0.1) for share in (0, 100))
    plain, levelled = (train(plan, tmp_path / str(plan.recipe.level), "cpu") for plan in plans)
    training, held_back = hold_back(samples, 0.1)
    assert plain.training["shift"] == 0
    assert levelled.training["shift"] == pytest.approx(level(plain.model, training)) != 0
    torch.testing.assert_close(levelled.model.state_dict(), plain.model.state_dict())
    scores = Metrics.of(evaluate(Counter(levelled.model), held_back))
    assert levelled.training["holdout"][0]["mae"] == pytest.approx(scores.mae)
