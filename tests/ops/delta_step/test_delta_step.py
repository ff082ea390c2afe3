"""tests/stress holds the kernel to float64."""

import pytest

import hopkern
from stress.operators import OPERATORS

OPERATOR = OPERATORS["delta_step"]


def test_the_reference_is_right():
    problem = OPERATOR.problem(OPERATOR.edges[0])
    with hopkern.backend("reference"):
        problem.check(problem.run({name: x.clone() for name, x in problem.inputs.items()}))


@pytest.mark.parametrize(
    ("name", "message"),
    [("qkv", "qkv must hold q, k and v"), ("history", "history must have"), ("z", "z must have")],
)
def test_a_bad_argument_is_named(name, message):
    problem = OPERATOR.problem(OPERATOR.edges[0])
    with pytest.raises(ValueError, match=message):
        problem.run(problem.inputs | {name: problem.inputs[name][:, 1:]})
