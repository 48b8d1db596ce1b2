"""Bad arguments raise an exception that names them, on either path, and nothing crashes the process."""

import random

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import crowdops
from crowdops import ops

from ..cases import OPERATORS
from ..harness import evaluate, record_calls


def calls(device):
    def zeros(*shape, **options):
        return torch.zeros(shape, **{"device": device, **options})

    maps = zeros(2, 4, 6, 6)
    deform = {"input": maps, "offset": zeros(2, 18, 4, 4), "weight": zeros(3, 4, 3, 3)}
    nd = {"input": maps, "offset_weight": zeros(18, 4, 3, 3), "offset_bias": zeros(18), "weight": zeros(3, 4, 3, 3)}
    mfg = {"gate_weight": zeros(4), "gate_bias": zeros(1), "gamma": zeros(1), "weight": zeros(4), "bias": zeros(1)}
    no_maps = [zeros(4, 6, 6), zeros(2, 0, 6, 6), zeros(2, 4, 0, 6), maps.long(), maps.cpu().numpy(), None]
    return [
        (
            crowdops.deform_conv2d,
            deform,
            {
                "input": no_maps,
                "stride": [0, -1, (1, 0), (1, 1, 1), 1.5, "1", 1 << 40],
                "padding": [-1, "same", 1 << 40],
                "dilation": [0, (1, -1), 3],
                "weight": [
                    zeros(3, 4, 7, 7),
                    zeros(3, 3, 3, 3),
                    zeros(3, 2, 3, 3),
                    zeros(0, 4, 3, 3),
                    maps[..., :3, :3].half(),
                ],
                "bias": [zeros(4), zeros(1, 3), zeros(3, device="meta"), 1.0],
                "offset": [
                    *(zeros(*shape) for shape in [(2, 17, 4, 4), (2, 54, 4, 4), (1, 18, 4, 4), (2, 18, 6, 6)]),
                    zeros(2, 18, 4, 4, device="meta"),
                    zeros(2, 18, 4, 4, dtype=torch.int32),
                    zeros(2, 18, 4, 4, dtype=torch.float64),
                ],
                "mask": [zeros(2, 18, 4, 4), zeros(2, 9, 4, 5), zeros(2, 9, 4, 4, dtype=torch.bool)],
            },
        ),
        (
            ops.nd_conv2d,
            nd,
            {"weight": [zeros(3, 4, 1, 1)], "offset_weight": [zeros(9, 4, 3, 3)], "offset_bias": [None], "form": ["a"]},
        ),
        (
            crowdops.nd_loss,
            {"offset": zeros(1, 18, 2, 2)},
            {"offset": [maps, *no_maps], "form": ["square", None], "reduction": ["max"]},
        ),
        (crowdops.strip_pool, {"x": maps}, {"x": no_maps}),
        (
            crowdops.eca,
            {"x": maps, "weight": zeros(3)},
            {"x": no_maps, "weight": [zeros(2), zeros(0), zeros(3, 3), [1, 2, 3]], "bias": [zeros(4)]},
        ),
        (
            crowdops.ssim,
            {"x": maps, "y": maps, "data_range": 1},
            {
                "x": no_maps,
                "y": [zeros(2, 4, 6, 5), zeros(1, 4, 6, 6), maps.byte(), maps.to("meta")],
                "data_range": [0, -1, float("nan"), float("inf"), None, "1", zeros()],
                "window_size": [0, 4, 33, 3.0],
                "sigma": [0, float("nan")],
                "padding": ["reflect", "valid"],
                "reduction": ["sum"],
            },
        ),
        (
            crowdops.counting_loss,
            {"pred": maps, "target": maps},
            {"pred": no_maps, "target": [maps[:, 0]], "alpha": [float("nan")], "beta": [None]},
        ),
        (ops.mfg_head, {"x": maps, **mfg}, {"weight": [zeros(5), zeros(2, 2)], "gamma": [zeros(2), 0.5]}),
        (ops.norm_act, {"x": maps, "norm": zeros(4)}, {"norm": [zeros(5), torch.nn.BatchNorm2d(5).to(device), None]}),
        (
            crowdops.density_map,
            {"points": zeros(3, 2), "size": (8, 8)},
            {
                "points": [zeros(3, 3), zeros(2), [], [[1.0, 2.0]], [zeros(1, 2), zeros(1, 2, device="meta")], None],
                "size": [(0, 8), (8, 8, 8), (8.0, 8), 1 << 40],
                "sigma": [0, -2.0, float("nan"), zeros(2), "adaptive", [zeros(3)] * 2],
                "stride": [0, 2.0],
                "sigma_range": [(3, 2), (0, 1), 4],
            },
        ),
    ]


@pytest.mark.parametrize("index", range(len(calls("cpu"))), ids=[call[0].__name__ for call in calls("cpu")])
def test_the_error_names_the_argument(index, either):
    function, good, mistakes = calls(either)[index]
    function(**good)
    for name, values in mistakes.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=name):
                function(**{**good, name: value})


def test_the_error_tells_the_value_and_what_was_expected():
    with pytest.raises(ValueError, match=r"offset must have shape \(1, 18·G, 3, 3\) .* got \(1, 18, 5, 5\)"):
        crowdops.deform_conv2d(torch.zeros(1, 2, 5, 5), torch.zeros(1, 18, 5, 5), torch.zeros(1, 2, 3, 3))


def spoil(value, rng):
    if isinstance(value, torch.Tensor):
        halved = [value.narrow(dim, 0, value.size(dim) // 2) for dim in range(value.dim())]
        return rng.choice([*halved, value.flatten()[:1], value.double(), value.half(), value.long(), value[None]])
    if isinstance(value, bool):
        return not value
    return rng.choice([0, -1, 2, 7]) if isinstance(value, int) else value


@pytest.mark.parametrize("name", OPERATORS)
def test_direct_callers_of_torch_ops_cannot_crash_it(name, device):
    case, rng, refused = OPERATORS[name](2, 8, 6, 7).to(device), random.Random(0), 0
    for operator, arguments in record_calls(lambda: evaluate(case.function, case.inputs)):
        flat, structure = tree_flatten(arguments)
        for i in [*range(len(flat))] * 4:
            try:
                with torch.no_grad():
                    operator(*tree_unflatten([*flat[:i], spoil(flat[i], rng), *flat[i + 1 :]], structure))
            except (ValueError, RuntimeError) as error:
                assert "crowdops: " in str(error)
                refused += 1
    assert refused
