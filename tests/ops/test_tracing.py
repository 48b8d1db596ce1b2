"""The operators under `torch.compile`, `torch.export` and `opcheck`."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from ..cases import OPERATORS
from ..harness import each_layout, error, evaluate, record_calls

each_operator = pytest.mark.parametrize("name", [name for name in OPERATORS if name not in ("norm_act", "strip_block")])


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(*inputs)


def assert_close(found, expected):
    assert max(error(*pair) for pair in zip(found, expected, strict=True)) <= 1e-5


@each_operator
def test_compiles_whole_and_once_for_all_sizes(name, device):
    torch.compiler.reset()
    first, second = (OPERATORS[name](*shape).to(device) for shape in ((2, 16, 10, 14), (5, 16, 13, 7)))
    compiled = torch.compile(first.function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_close(evaluate(compiled, first.inputs), evaluate(first.function, first.inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(evaluate(compiled, second.inputs), evaluate(first.function, second.inputs))


@each_operator
def test_an_exported_program_has_gradients(name, device):
    case = OPERATORS[name](2, 16, 10, 14).to(device)
    program = torch.export.export(Wrapper(case.function), (case.inputs,))
    assert any("crowdops" in str(node.target) for node in program.graph.nodes)
    exported = program.module()
    assert_close(evaluate(lambda *inputs: exported(list(inputs)), case.inputs), evaluate(case.function, case.inputs))


@each_layout
@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, layout, device):
    """On the calls that an operator really makes, forward and backward."""
    case = OPERATORS[name](2, 16, 6, 7).to(device, view=layout)
    with torch.no_grad():
        forward, inputs = record_calls(lambda: case.function(*case.inputs))[0]
    torch.library.opcheck(forward, tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), inputs))
    for operator, arguments in record_calls(lambda: evaluate(case.function, case.inputs))[1:]:
        arguments = tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        torch.library.opcheck(operator, arguments, test_utils=("test_schema", "test_faketensor"))
