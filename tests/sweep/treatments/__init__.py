"""A file for each way to put hopkern into a model.

Each has `check(subject)`, which returns a `Verdict`, or None if it does not apply to that subject.
It treats `subject.copy()` or `subject.build(...)`, and hands the result to `verdicts.compare`.
`ALWAYS`, if it has one, names the architectures that the tests run beside their random sample.
"""

import importlib
import pkgutil

TREATMENTS = {
    found.name: importlib.import_module(f"{__name__}.{found.name}")
    for found in pkgutil.iter_modules(__path__)
}
