"""`hopkern.nn.convert_norms`: the model runs, its DyTs are called, and it survives saving."""

import warnings

from hopkern.nn import DyT, convert_norms
from sweep.subjects import run
from sweep.treatments.quantize import saved
from sweep.verdicts import Verdict, refused


def check(subject):
    model, stock, called = subject.copy(), subject.copy(), {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        convert_norms(model)
    names = [name for name, module in model.named_modules() if isinstance(module, DyT)]
    if not names:
        return refused(caught[-1].message)
    for each in (stock, model):
        seen = called[each] = set()
        for name in names:
            each.get_submodule(name).register_forward_hook(lambda *_, s=seen, x=name: s.add(x))
        outputs = run(subject.cases["plain"], each)
    if not all(x.isfinite().all() for x in outputs):
        return Verdict("wrong", "an output is not finite")
    if missed := called[stock] - called[model]:
        return Verdict("wrong", f"{min(missed)} is no longer called")
    return saved(subject, model) if subject.library == "transformers" else Verdict("right")
