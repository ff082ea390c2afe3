"""Holds each treatment against the stock model, on every architecture that can be made tiny."""

import argparse
import fnmatch
import sys
import time
import warnings
from collections import Counter

import timm
import transformers

from sweep import subjects
from sweep.treatments import TREATMENTS
from sweep.verdicts import Verdict


def main():
    parser = argparse.ArgumentParser(prog="sweep", description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["*"], help="such as llama, 'qwen*' or 'timm/*'"
    )
    parser.add_argument("-t", "--treatment", action="append", choices=TREATMENTS)
    parser.add_argument("-v", "--verbose", action="store_true", help="list all, not only the wrong")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)

    names = [x for x in subjects.names() if any(fnmatch.fnmatch(x, y) for y in options.names)]
    if not names:
        parser.error(f"no architecture is called {' or '.join(options.names)}")
    counts = {treatment: Counter() for treatment in options.treatment or TREATMENTS}
    built = Counter()
    for name in names:
        start = time.process_time()
        for treatment, verdict in _verdicts(name, counts, built):
            if treatment in counts:
                counts[treatment][verdict.kind] += 1
            if options.verbose or verdict.kind == "wrong":
                seconds, detail = time.process_time() - start, " ".join(verdict.detail.split())
                print(
                    f"{name} {treatment}: {verdict.kind} ({seconds:.1f} s) {detail[:300]}",
                    flush=True,
                )

    print(f"\ntransformers {transformers.__version__}: {built['transformers']} architectures")
    print(f"timm {timm.__version__}: {built['timm']} families")
    print(f"no tiny stock model runs for {len(names) - built.total()} more\n")
    for treatment, count in counts.items():
        print(f"{treatment:<14}", *(f"{count[x]:>4} {x}" for x in ("right", "refused", "wrong")))
    return any(count["wrong"] for count in counts.values())


def _verdicts(name, treatments, built):
    try:
        subject = subjects.load(name)
    except subjects.Unbuildable as error:
        yield "stock", Verdict("unbuildable", str(error))
        return
    built[subject.library] += 1
    yield "stock", Verdict("built", f"{list(subject.inputs)} {list(subject.cases)}")
    for treatment in treatments:
        try:
            verdict = TREATMENTS[treatment].check(subject)
        except Exception as error:
            verdict = Verdict("wrong", f"{type(error).__name__}: {error}")
        if verdict is not None:
            yield treatment, verdict


sys.exit(main())
