"""tests/stress holds the kernels to float64."""

import pytest
import torch

import hopkern
from hopkern.ops.project import Part, ProjectArgs, project
from stress.operators import OPERATORS

OPERATOR = OPERATORS["project"]
X, WEIGHT = torch.zeros(2, 8, dtype=torch.bfloat16), torch.zeros(4, 8, dtype=torch.bfloat16)
FP8 = WEIGHT.to(torch.float8_e4m3fn)


@pytest.mark.parametrize("spec", OPERATOR.edges[:3])
def test_the_reference_is_right(spec):
    problem = OPERATOR.problem(spec)
    with hopkern.backend("reference"):
        problem.check(problem.run(problem.inputs))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (ProjectArgs(X, Part(WEIGHT[:, :4])), "weight must have shape"),
        (ProjectArgs(X, Part(FP8)), "scale must be given"),
        (ProjectArgs(X, Part(FP8, torch.ones(2, 1))), "scale must be per"),
        (ProjectArgs(X, Part(WEIGHT, lora_b=WEIGHT)), "must be given together"),
        (ProjectArgs(X, Part(WEIGHT, lora_a=X, lora_b=WEIGHT)), "lora_b must have shape"),
        (ProjectArgs(X, Part(WEIGHT), is_swiglu=True), "parts must be two"),
        (ProjectArgs(X, Part(WEIGHT), Part(X), is_swiglu=True), "the second weight must"),
    ],
)
def test_a_bad_argument_is_named(args, message):
    with pytest.raises(ValueError, match=message):
        project(args)
