import csv
import io
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from bench import fakes
from hopkern.bench import files
from hopkern.bench.report import Report
from hopkern.bench.results import BenchError


@pytest.fixture
def saved(tmp_path):
    files.save(fakes.results(), tmp_path)
    return tmp_path / "results.json"


def test_results_survive_the_file(saved):
    assert files.load(saved) == files.load(saved.parent) == fakes.results()
    assert sorted(path.name for path in saved.parent.iterdir()) == ["results.csv", "results.json"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_reads_the_same(saved, encoding):
    saved.write_text(saved.read_text(), encoding=encoding, newline="\r\n")
    assert files.load(saved) == fakes.results()


def test_a_file_from_the_first_release_opens_whole(tmp_path):
    path = Path(__file__).with_name("results-0.1.0.json")
    results = files.load(path)
    files.save(results, tmp_path)
    assert json.loads((tmp_path / "results.json").read_text()) == json.loads(path.read_text())
    text = io.StringIO()
    Report(Console(file=text)).row(results.rows[0])
    assert "flash-attn-3 (recorded)" in text.getvalue()


def test_an_earlier_run_is_not_overwritten(saved):
    for out, message in ((saved.parent, "another run"), (saved / "inside", "cannot write to")):
        with pytest.raises(BenchError, match=message), files.claim(out):
            pass
    assert files.load(saved) == fakes.results()
    assert (saved.parent / "results.csv").read_text()


@pytest.mark.parametrize(("out", "winners"), [(Path("new/run"), 1), (Path(), 1), (None, 8)])
def test_runs_that_start_together_never_share_a_folder(tmp_path, monkeypatch, out, winners):
    monkeypatch.chdir(tmp_path)
    start = threading.Barrier(8)

    def run(_):
        start.wait()
        try:
            return claims.enter_context(files.claim(out))
        except BenchError:
            return None

    with ExitStack() as claims, ThreadPoolExecutor(8) as threads:
        folders = list(filter(None, threads.map(run, range(8))))
    assert len(folders) == len(set(folders)) == winners


def test_a_run_that_measured_nothing_gives_its_folder_back(tmp_path):
    with pytest.raises(KeyboardInterrupt), files.claim(tmp_path):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "format version 2, and this hopkern reads up to 1"),
        ('"version": 1', '"version": "1"', "its format version is '1'"),
        ('"hopkern-bench"', '"other"', "not a result file"),
        ('"rows"', '"lines"', "rows is missing"),
        ('"device_us": 10.0', '"device_us": NaN', r"rows\[0\].cells\[0\].device_us must be a"),
        ('"device_us": 10.0', '"device_us": -1', "not negative, but is -1"),
        ('"device_us": 10.0', '"device_us": "10"', "but is '10'"),
        ('"status": "ok"', '"status": "fine"', "status must be one of ok, wrong"),
        ('"planned_rows": 2}', "", "is damaged"),
    ],
)
def test_damaged_and_newer_files(saved, old, new, message):
    saved.write_text(saved.read_text().replace(old, new, 1))
    with pytest.raises(BenchError, match=message):
        files.load(saved)


@pytest.mark.parametrize("content", [b"", b"[]", b"\x89PNG\xff", b"a,b\n1,2\n", b"[" * 100_000])
def test_other_files(saved, content):
    saved.write_bytes(content)
    with pytest.raises(BenchError, match=str(saved)):
        files.load(saved)


@settings(max_examples=150)
@given(data=st.data())
def test_any_changed_value_is_refused_or_shown(tmp_path, data):
    files.save(fakes.results(), tmp_path)
    path = tmp_path / "results.json"
    parent = document = json.loads(path.read_text())
    while True:
        keys = list(parent) if isinstance(parent, dict) else range(len(parent))
        key = data.draw(st.sampled_from(keys))
        if not (
            isinstance(parent[key], dict | list) and parent[key] and data.draw(st.integers(0, 5))
        ):
            break
        parent = parent[key]
    junk = [None, True, 0, 1e308, 1e-320, 10**400, "\x1b[2J[/bold]", "\ud800", [], {}, [[]]]
    parent[key] = data.draw(st.sampled_from(junk))
    path.write_text(json.dumps(document))
    try:
        results = files.load(path)
    except BenchError:
        return
    text = io.StringIO()
    report = Report(Console(file=text))
    report.header(results.header)
    for row in results.rows:
        report.row(row)
    report.summary(results)
    report.comparison(fakes.results(), results)
    assert b"\x1b" not in text.getvalue().encode()


def test_the_csv_has_a_line_for_each_cell(saved):
    with (saved.parent / "results.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == 10
    ours, slow = lines[:2]
    assert [ours[key] for key in ("tflops", "gbps", "roof_share")] == ["400.0", "1000.0", "0.5"]
    assert (slow["our_device_speedup"], slow["our_eager_speedup"]) == ("2.0", "3.0")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", ' =A1,"x"\nmore'])
def test_text_in_a_csv_cell_stays_text(tmp_path, text):
    results = fakes.results()
    results.rows[0].cells[0].note = text
    files.save(results, tmp_path)
    with (tmp_path / "results.csv").open(newline="") as file:
        assert next(csv.DictReader(file))["note"] == "'" + text
