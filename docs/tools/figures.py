"""Makes the manual's tables and chart from the runs of `hopkern bench` in benchmarks/results/.

A page gets them between the lines `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import collections
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from hopkern.bench import files, summary
from hopkern.bench.report import number
from hopkern.bench.results import METRICS, Header, Row
from hopkern.bench.shapes import require

ROOT = Path(__file__).parents[2]
PAGES, CHART = ("README.md", "docs/performance.md"), "docs/speedups.png"
TIMES = "\N{MULTIPLICATION SIGN}"
GAIN, LOSS, GREY = "#7ab8f5", "#cf222e", "#59636e"

STEP, RECIPES = "Qwen3.5-0.8B LoRA step", "Qwen3.5 recipes"
TOKEN = "Generation, a token"
AMPERE_STEP = "Ampere: the LoRA step"
PIPELINE = "Depth Anything 3 with its heads"
# Each group's rows, by how `hopkern bench --list` prints them, and whether it is in the chart.
GROUPS = {
    "ViT attention": ("vit: attention alone", True),
    "Long attention": ("vit: long rows", True),
    "ViT attention module": ("vit: whole module", False),
    "Extend attention": ("extend: (extend|prefill)", True),
    "Extend attention, random lengths": ("extend: random(?!.*qk=576)", False),
    "Absorbed MLA": ("extend: absorbed", False),
    "Paged decoding": ("serving: paged", True),
    "FP8 caches": ("serving: FP8", False),
    "MLA decoding": ("serving: MLA", False),
    "Batch-invariant attention": ("serving: invariant attention", False),
    "Batch-invariant delta rule": ("serving: invariant delta", False),
    "Batch-invariant linear layers": ("serving: invariant linear", False),
    "Attention, both passes": ("backward: dense", True),
    "Attention, both passes, packed": ("backward: packed", True),
    "Attention, both passes, other shapes": ("backward: other", False),
    "Delta rule, forward": ("delta: .*passes=forward", True),
    "Delta rule, both passes": ("delta: .*passes=both", True),
    STEP: ("delta: .*LoRA step", True),
    RECIPES: ("delta: .*recipes", False),
    TOKEN: ("generate: a token", False),
    "Generation, the first token": ("generate: the first", False),
    "Linear, few rows": ("linear: few", True),
    "Linear, many rows": ("linear: many", True),
    "Linear, random shapes": ("linear: random", True),
    "FP8 linear, tuned shapes": ("fp8: FP8 input, cold", True),
    "FP8 linear, random shapes": ("fp8: FP8 input, random", True),
    "FP8 linear, hot weights": ("fp8: FP8 input, hot", False),
    "FP8 linear, 16-bit input": ("fp8: 16-bit input, cold", False),
    "FP8 linear, 16-bit input, hot weights": ("fp8: 16-bit input, hot", False),
    "DyT, forward": ("dyt: .*passes=forward", False),
    "DyT, backward": ("dyt: .*passes=backward", False),
    "DyT, both passes": ("dyt: .*passes=both", True),
    "DINOv2": ("vision: DINOv2:", True),
    "DINOv2 in FP8": ("vision: DINOv2 in FP8", True),
    "Depth Anything 3's backbone": ("vision: .*backbone:", True),
    "Depth Anything 3's backbone in FP8": ("vision: .*backbone in FP8", True),
    PIPELINE: ("vision: .*with its heads", False),
    "Ampere: ViT attention": ("ampere vit: attention alone", False),
    "Ampere: long attention": ("ampere vit: long rows", False),
    "Ampere: extend attention": ("ampere extend:", False),
    "Ampere: delta rule, both passes": ("ampere delta: .*passes=both", False),
    AMPERE_STEP: ("ampere delta: .*LoRA step", False),
    "Ampere: a token": ("ampere generate: a token", False),
    "Ampere: linear, few rows": ("ampere linear: few", False),
}
Groups = dict[str, list[Row]]


def load(root: Path) -> tuple[list[Header], Groups]:
    runs = [files.load(path) for path in sorted(root.glob("benchmarks/results/*.json"))]
    devices = {run.header.device for run in runs}
    require(len(devices) < 2, f"the results are from several devices: {sorted(devices)}")
    rows: dict[str, Row] = {}
    for row in (row for run in runs for row in run.rows):
        is_ampere = row.ours is not None and row.ours.backend == "ampere"
        name = f"{'ampere ' * is_ampere}{summary.title(row)}: {row.shape}"
        require(name not in rows, f"two results hold {name}")
        require(bool(row.ours and row.ours.time(row.metric)), f"hopkern has no time on {name}")
        row.cells = [cell for cell in row.cells if cell.role != "recorded"]  # from another card
        rows[name] = row
    groups = {
        title: [row for name, row in rows.items() if re.match(pattern, name)]
        for title, (pattern, _) in GROUPS.items()
    }
    return [run.header for run in runs], {title: rows for title, rows in groups.items() if rows}


def table(*lines: Sequence[object]) -> str:
    lines = (lines[0], ["---"] * len(lines[0]), *lines[1:])
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def label(ratios: summary.Ratios | None) -> str:
    return f"{ratios.mean:.2f}{TIMES} (worst {ratios.worst:.2f}{TIMES})" if ratios else "-"


def best_peers(rows: Iterable[Row]) -> str:
    """Those that are the best on some row, the most frequent first."""
    wins = collections.Counter(c.provider for row in rows if (c := row.best_peer(row.metric)))
    return ", ".join(provider for provider, _ in wins.most_common())


def setup(headers: list[Header]) -> str:
    first, versions = headers[0], dict.fromkeys(v for h in headers for v in h.versions.items())
    matmul = ", ".join(f"{number(rate)} in {name}" for name, rate in first.matmul_tflops.items())
    return (
        f"Measured on one {first.device}, which copies {number(first.copy_gbps)} GB/s, and whose "
        f"matrix products reach these TFLOP/s: {matmul}.\n"
        f"Software: {', '.join(' '.join(version) for version in versions)}."
    )


def speedups(groups: Groups) -> str:
    lines: list[Sequence[object]] = [
        ("Workload", "Rows", "Best peers", "Device time", "Eager time")
    ]
    for title, rows in groups.items():
        if count := sum(bool(row.best_peer(row.metric)) for row in rows):
            means = (label(summary.against_best(rows, metric)) for metric in METRICS)
            lines.append((title, count, best_peers(rows), *means))
    return table(*lines)


def times(title: str, rows: list[Row]) -> str:
    """What all the rows' shapes share goes in the heading. Each row's fastest is bold."""
    shapes = [row.shape.split() for row in rows]
    shared = [word for word in shapes[0] if all(word in shape for shape in shapes)]
    providers = dict.fromkeys(c.provider for r in rows for c in r.cells if c.time(r.metric))
    lines = [(f"{title}: `{' '.join(shared)}`" if shared else title, *providers)]
    for row, shape in zip(rows, shapes, strict=True):
        timed = [(cell, time) for cell in row.cells if (time := cell.time(row.metric))]
        least = min(time for cell, time in timed if cell.role != "floor")
        texts = dict.fromkeys(providers, "-")
        for cell, time in timed:
            text = number(time)
            if title in (STEP, RECIPES, AMPERE_STEP):
                text = f"{number(time, 1e3)} ms, {number(cell.peak_bytes, 1e9)} GB"
                text += f", {row.roof_us / time:.0%}" if row.roof_us else ""
            elif title == TOKEN and cell.role == "ours" and row.roof_us:
                text += f", {row.roof_us / time:.0%}"
            elif title == PIPELINE:
                images = re.search(r"images=(\d+)", row.shape)
                text = f"{number(int(images[1] if images else 1) * 1e6 / time)} images/s"
            texts[cell.provider] = f"**{text}**" if time == least else text
        lines.append((" ".join(word for word in shape if word not in shared), *texts.values()))
    return table(*lines)


def step_errors(row: Row) -> str:
    errors = row.ours.errors if row.ours else []
    lines = ((e.name, f"{e.value:.3g}", f"{e.baseline:.3g}") for e in errors)
    return table(("Relative error against fp32", "hopkern", "stock"), *lines)


def bars(groups: Groups) -> list[tuple[str, str, summary.Ratios]]:
    return [
        (title, best_peers(rows), ratios)
        for title, rows in groups.items()
        if GROUPS[title][1] and (ratios := summary.against_best(rows, rows[0].metric))
    ]


def description(device: str, groups: Groups) -> str:
    """The chart in words: its alternative text, which its file also holds."""
    lines = (f"{title}: {label(ratios)} over {peers}." for title, peers, ratios in bars(groups))
    return "\n".join([f"Speed-up over the best peer, on an {device}.", *lines])


def draw(device: str, groups: Groups) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.5 * len(bars(groups))), layout="constrained")
    figure.suptitle(f"Speed-up over the best peer, on an {device}", weight="bold")
    axes = figure.add_subplot(xscale="log", frame_on=False)
    margin: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "ha": "right"}
    for y, (title, peers, ratios) in enumerate(bars(groups)):
        axes.text(0, y, title, va="bottom", **margin)
        axes.text(0, y + 0.05, f"over {peers}", va="top", color=GREY, size="small", **margin)
        axes.barh(y, ratios.mean - 1, 0.6, left=1, color=GAIN if ratios.mean >= 1 else LOSS)
        axes.text(max(ratios.mean, 1) * 1.03, y, label(ratios), va="center")
        axes.plot(ratios.worst, y, "o", markersize=4, color=LOSS if ratios.worst < 1 else "black")
    axes.axvline(1, color=GREY, linewidth=0.8)
    low, high = axes.get_xlim()
    axes.set(xlim=(min(low, 0.9), high * 1.7), xticks=[], yticks=[])
    axes.minorticks_off()
    axes.invert_yaxis()
    return figure


def pages(root: Path = ROOT) -> dict[str, str]:
    """Each page as it should be. A block whose rows have no results is empty."""
    headers, groups = load(root)
    blocks = dict.fromkeys(["headline", "setup", "speed-ups", "step errors", *GROUPS], "")
    blocks.update({title: times(title, rows) for title, rows in groups.items()})
    if groups:
        blocks["headline"] = f"![{description(headers[0].device, groups)}]({CHART})"
        blocks.update({"setup": setup(headers), "speed-ups": speedups(groups)})
    if steps := groups.get(STEP):
        blocks["step errors"] = step_errors(steps[0])

    def fill(match: re.Match[str]) -> str:
        return "\n\n".join(filter(None, [match[1], blocks[match[2]], "<!-- end -->"]))

    marked = re.compile(r"(<!-- figures: ([^>]*) -->).*?<!-- end -->", re.DOTALL)
    return {page: marked.sub(fill, (root / page).read_text(encoding="utf-8")) for page in PAGES}


def main(root: Path = ROOT) -> None:
    for page, text in pages(root).items():
        (root / page).write_text(text, encoding="utf-8")
    headers, groups = load(root)
    if groups:
        metadata = {"Description": description(headers[0].device, groups)}
        draw(headers[0].device, groups).savefig(root / CHART, dpi=130, metadata=metadata)


if __name__ == "__main__":
    main()
