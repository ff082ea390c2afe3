"""A seeded sample of the sweep. `make sweep` runs all of it."""

import random

import pytest

from sweep import subjects
from sweep.treatments import TREATMENTS

SAMPLE = {*random.Random(0).sample(subjects.names(), 30)}
SAMPLE |= {name for treatment in TREATMENTS.values() for name in getattr(treatment, "ALWAYS", ())}


@pytest.fixture(scope="module", params=sorted(SAMPLE))
def subject(request):
    try:
        return subjects.load(request.param)
    except subjects.Unbuildable as error:
        pytest.skip(f"no tiny stock model: {error}")


@pytest.mark.parametrize("treatment", TREATMENTS)
def test_right_or_refused(subject, treatment):
    verdict = TREATMENTS[treatment].check(subject)
    if verdict is None:
        pytest.skip("does not apply")
    assert verdict.kind != "wrong", verdict.detail
