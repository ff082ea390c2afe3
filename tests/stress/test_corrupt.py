"""Wrong offsets and indices touch no memory outside the tensors, and do not hang."""

from contextlib import suppress

import pytest
import torch

from checks import corruptions
from stress.operators import OPERATORS
from stress.placement import Placed, guarded


def index_tensors():
    """(operator, the first edge that has this integer input, the input)."""
    found = {}
    for name, operator in OPERATORS.items():
        for spec in operator.edges:
            for key, x in operator.problem(spec).inputs.items():
                if x.dtype in (torch.int32, torch.int64):
                    found.setdefault(f"{name}-{key}", (name, spec, key))
    return [pytest.param(*case, id=title) for title, case in found.items()]


@pytest.mark.native
@pytest.mark.timeout(600, method="thread")
@pytest.mark.parametrize(("name", "spec", "key"), index_tensors())
def test_only_outputs_are_written(device, backend, name, spec, key):
    OPERATORS[name].skip_unless_on(backend)
    problem = OPERATORS[name].problem(spec)
    right = problem.inputs[key]
    for wrong in corruptions(right.flatten()):
        problem.inputs[key] = wrong.view_as(right)
        placed = Placed(problem, device, guarded)
        with suppress(*[ValueError] * (backend == "cpu")):  # The CPU checks, and may refuse.
            placed.run()
        placed.assert_only_written(problem.written)
