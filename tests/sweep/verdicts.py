"""What a treatment makes of an architecture, and how outputs are compared."""

from typing import NamedTuple

import torch

from sweep.subjects import run


class Verdict(NamedTuple):
    kind: str  # "right", "refused" or "wrong"
    detail: str = ""


def refused(error):
    return Verdict("refused", str(error))


def error(found, expected):
    """The largest relative L2 error among the outputs. Infinite if one is missing or not finite."""
    if [x.shape for x in found] != [x.shape for x in expected]:
        return torch.inf
    pairs = zip(found, expected, strict=True)
    errors = [(a.double() - b).norm() / b.double().norm().clamp(min=1e-30) for a, b in pairs]
    return torch.stack(errors).nan_to_num(torch.inf, torch.inf).max().item()


def compare(subject, model, tolerance=1e-4, references=None):
    """Runs every case on `model`, which is wrong if one raises or is far from stock's.

    `references(name)` yields the outputs that count as right in a case, if not just stock's.
    """
    faults = []
    for name, case in subject.cases.items():
        try:
            found = run(case, model)
        except Exception as failure:
            faults.append(f"{name}: {type(failure).__name__}: {failure}")
            continue
        errors = []
        for expected in references(name) if references else [subject.expected[name]]:
            errors.append(error(found, expected))
            if errors[-1] <= tolerance:
                break
        else:
            faults.append(f"{name}: off by {min(errors):.1e}")
    return Verdict("wrong", "; ".join(faults)) if faults else Verdict("right")
