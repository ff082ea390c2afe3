import pytest

from examples.test_pretrained_models import LANGUAGE_MODEL, download, run_example


def scores(monkeypatch, capsys, *arguments):
    run_example(monkeypatch, "fp8_quality.py", *arguments)
    rows = capsys.readouterr().out.splitlines()[1:]
    stock, *converted = (float(row.split()[-1]) for row in rows)
    assert len(converted) == 4
    return stock, converted


def test_dinov2_keeps_its_features(monkeypatch, capsys):
    folder = download("facebook/dinov2-small")
    stock, converted = scores(monkeypatch, capsys, "vision", "--model", folder)
    assert all(0.99 < cosine < stock for cosine in converted)


def test_language_model_keeps_its_perplexity(monkeypatch, capsys):
    arguments = ("language", "--model", download(LANGUAGE_MODEL), "--windows", "1")
    stock, converted = scores(monkeypatch, capsys, *arguments)
    assert converted == pytest.approx([stock] * 4, rel=0.1)
    assert stock not in converted
