import contextlib
import itertools
import time

import pytest
import torch

from bench import fakes
from bench.fakes import CPU, Doubling, measured
from hopkern.bench import sweep
from hopkern.bench.case import Inputs
from hopkern.bench.plan import Entry
from hopkern.bench.timer import Timer, peak_bytes


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the calls advance."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def advance(seconds):
        now[0] += seconds

    return advance


def test_the_median_round_counts(clock):
    seconds = iter([0.1, 0.3, 0.1, 9.0])
    subject = Timer([lambda: clock(next(seconds))], CPU)
    while subject.wants_more(3):
        subject.sample()
    assert subject.eager_us == pytest.approx(300_000)
    assert subject.device_us is None


def test_one_slow_call_does_not_keep_a_provider_cold(clock):
    seconds = [0.1]
    subject = Timer([lambda: clock(seconds.pop() if seconds else 0.004)], CPU)
    for _ in range(3):
        seconds.append(0.006)  # after another provider
        subject.sample()
    assert subject.eager_us == pytest.approx(4000)


def test_the_first_calls_after_the_others_set_up_are_not_timed(clock):
    seconds = [0.008]
    subject = Timer([lambda: clock(seconds.pop() if seconds else 0.004)], CPU)
    seconds += [0.008] * 4
    subject.sample()
    assert subject.eager_us == pytest.approx(4000)


@pytest.mark.parametrize(("seconds", "rounds"), [(1e-4, 5), (0.1, 3), (0.4, 2), (3.0, 1)])
def test_slow_calls_get_fewer_rounds(clock, seconds, rounds):
    subject = Timer([lambda: clock(seconds)], CPU)
    for _ in range(rounds):
        assert subject.wants_more(None)
        subject.sample()
    assert not subject.wants_more(None)
    assert subject.eager_us == pytest.approx(seconds * 1e6)


def test_cold_inputs_rotate_through_three_times_the_cache(clock):
    assert Inputs(CPU, 1000).cold_copies(70) == (43, "")
    assert Inputs(CPU, 1000).cold_copies(1) == (512, "too small to keep cold")
    seen = []
    subject = Timer([lambda i=i: (seen.append(i), clock(0.003)) for i in range(5)], CPU)
    subject.sample()
    subject.sample()
    assert seen == [i % 5 for i in range(len(seen))]


def test_providers_take_turns(monkeypatch):
    order = []
    monkeypatch.setattr(
        Timer, "sample", lambda self, real=Timer.sample: (order.append(self), real(self))
    )
    measured(Doubling(), repeats=3)
    assert [int(t is order[0]) for t in order] == [1, 0, 0, 1, 1, 0]


def test_peak_memory_counts_temporaries_but_not_inputs():
    x = torch.ones(1000)
    assert peak_bytes(lambda: (x + x) * x, CPU) == 8000
    assert peak_bytes(lambda: x.add_(x), CPU) == 0


def test_a_wrong_result_gets_no_time():
    for provider, note in [("wrong", "off by 5.00e-01"), ("nan", "not finite"), ("short", "not")]:
        row, cells = measured(Doubling(), ["hopkern", provider])
        assert (cells[provider].status, cells[provider].eager_us) == ("wrong", None)
        assert note in cells[provider].note
        assert cells["hopkern"].eager_us > 0
        assert row.failed


def test_a_peers_trouble_is_noted_and_fails_nothing():
    row, cells = measured(Doubling(), ["missing", "picky", "raises", "greedy", "rough", "hopkern"])
    assert [(cell.status, cell.note) for cell in cells.values()] == [
        ("missing", "not installed"),
        ("refused", "needs even sizes"),
        ("refused", "no kernel"),
        ("out of memory", ""),
        ("ok", ""),
        ("ok", ""),
    ]
    assert not row.failed
    assert row.roof_us == pytest.approx(2.0)  # its bytes take longer than its operations


def test_a_crash_or_a_hang_costs_only_its_cell():
    lists = [("hopkern", "crashes", "hangs", "right"), *[("crashes", "hopkern")] * 2]
    entries = [Entry(fakes.WORKLOAD, "all", Doubling(), providers) for providers in lists]
    with contextlib.closing(sweep.Sweep(entries, sweep.Settings(CPU, 20, repeats=1))) as run:
        header = run.prepare(lambda done, total: None)
        rows = [run.measure(entry, header) for entry in entries]
    cells = list(itertools.chain.from_iterable(row.cells for row in rows))
    assert all((cell.status == "ok") == (cell.provider in ("hopkern", "right")) for cell in cells)
    assert [cell.note for cell in cells if cell.status != "ok"] == [
        "its process died (Killed)",
        "no answer in 20 s (see --timeout)",
        "its process died (Killed)",
        "left out after 2 crashes",
    ]


@pytest.mark.gpu
def test_a_graph_leaves_out_the_hosts_time():
    device = torch.device("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(8, device=device)
        slow_host = Timer([lambda: (time.sleep(0.001), x + 1)[1]], device)
        syncing = Timer([lambda: x.sum().item()], device)
        for subject in (slow_host, syncing):
            subject.capture()
            subject.sample()
        assert slow_host.replayed.tolist() == [2.0] * 8
    assert slow_host.device_us < 100 < 1000 < slow_host.eager_us
    assert syncing.device_us is None
