"""`hopkern.patch`: equal to the stock model, with packed documents apart, or refused unchanged."""

import hopkern
from sweep.subjects import run
from sweep.verdicts import Verdict, compare, error, refused

ALWAYS = ("llama", "qwen3_5", "qwen3_5_text", "dinov2", "vit", "timm/vision_transformer")


def check(subject):
    model = subject.copy()
    try:
        report = hopkern.patch(model)
    except (ValueError, RuntimeError) as failure:
        if not _is_stock(subject, model):
            return Verdict("wrong", f"changed, although refused: {failure}")
        # A ValueError says that it is of no known family. The known ones must fit.
        return refused(failure) if type(failure) is ValueError else Verdict("wrong", str(failure))

    is_decoder = "attention and packed documents" in report.changes.values()

    def compared(ours, stock):
        def references(name):
            is_apart = name == "packed" and is_decoder
            return [subject.documents_alone if is_apart else run(subject.cases[name], stock)]

        if (verdict := compare(subject, ours, references=references)).kind == "wrong":
            return verdict
        with hopkern.backend("reference"):  # which fuses fp32
            return compare(subject, ours, references=references)

    verdict = compared(model, subject.stock)
    if verdict.kind == "right" and subject.library == "transformers":
        on_sdpa = subject.build("sdpa")  # Documents and masks reach it in another way than "eager".
        hopkern.patch(on_sdpa)
        verdict = compared(on_sdpa, subject.build("sdpa"))
    hopkern.unpatch(model)
    if not _is_stock(subject, model) or error(
        run(subject.cases["plain"], model), subject.expected["plain"]
    ):
        return Verdict("wrong", "unpatch does not give the stock model back")
    return verdict if verdict.kind == "wrong" else Verdict("right", str(report))


def _is_stock(subject, model):
    pairs = zip(model.modules(), subject.stock.modules(), strict=True)
    return all(type(a) is type(b) and "_hopkern" not in vars(a) for a, b in pairs)
