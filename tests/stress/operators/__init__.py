"""Every operator with a kernel. One that is added here gets every stress test."""

import pytest

from stress.operators import (
    attention,
    attention_backward,
    decoding,
    delta_rule,
    dyt,
    fp8_linear,
    layers,
    linear,
    projection,
    vision,
)

FAMILIES = {
    "attention": attention.OPERATORS,
    "attention_backward": attention_backward.OPERATORS,
    "delta_rule": delta_rule.OPERATORS,
    "linear": linear.OPERATORS,
    "fp8_linear": fp8_linear.OPERATORS,
    "dyt": dyt.OPERATORS,
    "layers": layers.OPERATORS,
    "projection": projection.OPERATORS,
    "vision": vision.OPERATORS,
    "decoding": decoding.OPERATORS,
}
OPERATORS = {name: each for family in FAMILIES.values() for name, each in family.items()}


def each_spec(kind):
    """Gives a test the `name` and `spec` of every operator's "edges" or "full" cases."""
    cases = [
        pytest.param(name, spec, id=f"{name}-{i}")
        for name, operator in OPERATORS.items()
        for i, spec in enumerate(getattr(operator, kind) or operator.edges[:1])
    ]
    return pytest.mark.parametrize(("name", "spec"), cases)
