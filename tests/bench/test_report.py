import io

import pytest
from rich.console import Console

from bench import fakes
from hopkern.bench import plots, summary
from hopkern.bench.report import Report
from hopkern.bench.results import BenchError, Cell


def shown(method, *arguments):
    """The lines of a report in 80 columns, with single spaces."""
    text = io.StringIO()
    method(Report(Console(file=text, width=80)), *arguments)
    lines = text.getvalue().splitlines()
    assert max(map(len, lines)) <= 80
    return [" ".join(line.split()) for line in lines]


def test_a_row_shows_times_memory_rates_and_the_back_end():
    lines = shown(Report.row, fakes.results().rows[0])
    assert "hopkern [hopper] 10.0 20.0 2.00 400 1,000 50%" in lines
    assert "absent: not installed" in lines
    assert lines[-1] == "speed-up: 1.00x quick (device), 3.00x slow (eager)"  # never the floor


def test_the_summary_has_geometric_means_and_worst_rows():
    lines = shown(Report.summary, fakes.results())
    assert "slow 2 4.00x 2.00x 3.00x 3.00x" in lines
    assert "quick 2 0.50x 0.25x 4.00x 4.00x" in lines
    assert f"{summary.BEST_PEER} 2 0.50x 0.25x 3.00x 3.00x" in lines
    assert lines[-1] == "Every timed result passed its check."


def test_a_mean_over_some_rows_says_so_and_failures_are_repeated():
    results = fakes.results()
    results.rows[1].cells[0].fail("wrong", "output: off by a lot " * 9)
    results.planned_rows = 5
    lines = shown(Report.summary, results)
    assert "slow 1/2 2.00x 2.00x 3.00x 3.00x" in lines
    assert "The run was stopped after 2 of 5 rows." in lines
    assert any(line.startswith("hopkern: WRONG: output") for line in lines)
    assert lines[-1] == "1 of 2 rows failed."


def test_a_recorded_time_is_labelled_and_is_never_the_best_peer():
    results = fakes.results()
    results.rows[0].cells[-1] = Cell("absent", "recorded", device_us=1.0)
    assert results.rows[0].best_peer("device").provider == "quick"
    assert "absent (recorded) 1/2 0.10x 0.10x - -" in shown(Report.summary, results)


def test_comparing_two_runs():
    old, new = fakes.results(), fakes.results(scale=0.5)
    new.header.device, new.header.versions["torch"] = "Another card", "2.12"
    new.rows[1].cells[1].fail("out of memory", "")
    lines = shown(Report.comparison, old, new)
    assert "hopkern 5.00 10.0 2.00x 20.0 20.0 1.00x" in lines
    assert "hopkern 2 2.00x 2.00x 1.00x 1.00x" in lines
    assert "slow: was ok, now out of memory" in lines
    assert "torch: 2.11 -> 2.12" in lines
    assert any("devices differ" in line for line in lines)


def test_plots_stay_in_their_folder_and_overwrite_nothing(tmp_path):
    results = fakes.results()
    results.rows[1].workload, results.rows[1].shape = "../up", r"$\unknown$"
    paths = plots.draw(results, tmp_path)
    assert paths == [tmp_path / "vit.png", tmp_path / "___up.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in paths)
    with pytest.raises(BenchError, match="already exists"):
        plots.draw(results, tmp_path)
