"""Seeded cases of any shape, layout, dtype and option agree with float64."""

import random
from functools import partial

import pytest

from checks import available_isas
from stress.operators import FAMILIES, OPERATORS
from stress.placement import Placed, random_layout

pytestmark = pytest.mark.native
CASES_OF_A_FAMILY, QUICK_CASES_OF_AN_OPERATOR = 1012, 12


def pytest_generate_tests(metafunc):
    """A family's first operator is its main one, and gets the full count to itself."""
    cases = []
    for first, *rest in FAMILIES.values():
        counts = {first: CASES_OF_A_FAMILY} | dict.fromkeys(rest, CASES_OF_A_FAMILY // 4)
        if not metafunc.config.getoption("--stress"):
            counts = dict.fromkeys(counts, QUICK_CASES_OF_AN_OPERATOR)
        cases += [(name, seed) for name, count in counts.items() for seed in range(count)]
    metafunc.parametrize(("name", "seed"), cases)


def test_case(device, backend, monkeypatch, name, seed):
    rng, operator = random.Random(f"{name} {seed}"), OPERATORS[name]
    operator.skip_unless_on(backend)
    spec = operator.draw(rng, backend == "cpu")
    placed = Placed(operator.problem(spec, seed), device, partial(random_layout, rng))
    variable, value = "HOPKERN_EMULATED_SMS", str(rng.choice([2, 5, 16, 114, 132]))
    if backend == "cpu":
        variable, value = "HOPKERN_CPU_ISA", rng.choice(available_isas())
    monkeypatch.setenv(variable, value)
    print(spec, f"{variable}={value}", placed, sep="\n")
    placed.check(placed.run())
