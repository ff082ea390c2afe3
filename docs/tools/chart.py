"""Draws the README's chart, and writes its alternative text, from docs/performance.md's tables."""

import re
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[2]
CHART = "docs/speedups.png"
GAIN, LOSS, GREY = "#7ab8f5", "#cf222e", "#59636e"


class Bar(NamedTuple):
    peer: str
    heading: str  # of the table
    column: str
    row: str = "Speed-up"
    repeat: int = 0  # which of the columns with that name


STEP = "The Qwen3.5-0.8B LoRA step"
COLD, EAGER = "Cold weights, device time", "Cold weights, called eagerly"
BARS = {
    "ViT attention": [
        Bar("SDPA, cuDNN", "Attention alone", "cuDNN"),
        Bar("SDPA, flash", "Attention alone", "Flash"),
    ],
    "Extend attention": [
        Bar("FlashAttention-3 †", "Extend attention", "FA3†"),
        Bar("SGLang's Triton kernel †", "Extend attention", "SGLang†"),
    ],
    "Delta rule, forward": [Bar("fla", "Forward", "fla")],
    "Qwen3.5-0.8B LoRA step ‡": [
        Bar("transformers, 4,096 tokens", STEP, "Speed-up", "4,096"),
        Bar("transformers, 8,192 tokens", STEP, "Speed-up", "8,192"),
    ],
    "FP8 linear, FP8 input": [
        Bar("cuBLASLt", COLD, "cuBLASLt"),
        Bar("bf16 addmm", COLD, "`addmm`"),
        Bar("bf16 addmm, eager calls", EAGER, "`addmm`"),
    ],
    "FP8 linear, 16-bit input": [
        Bar("cuBLASLt", COLD, "cuBLASLt", repeat=1),
        Bar("bf16 addmm", COLD, "`addmm`", repeat=1),
        Bar("bf16 addmm, eager calls", EAGER, "`addmm`", repeat=1),
    ],
    "DyT, forward + backward": [Bar("Liger", "Dynamic Tanh", "Liger", "Forward + backward")],
}


def speedups(bar: Bar) -> list[str]:
    """The mean, and the worst if there is one, from the first table under the bar's heading."""
    text = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    section = text.split(f"# {bar.heading}\n")[1]
    table = section[section.index("\n|") :].strip().split("\n\n")[0]
    header, *rows = ([cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines())
    column = [i for i, name in enumerate(header) if name == bar.column][bar.repeat]
    (row,) = (row for row in rows if row[0] == bar.row)
    return re.findall(r"([\d.]+)\N{MULTIPLICATION SIGN}", row[column])


def label(bar: Bar) -> str:
    mean, *worst = (f"{figure}\N{MULTIPLICATION SIGN}" for figure in speedups(bar))
    return mean + "".join(f" (worst {figure})" for figure in worst)


def draw() -> Figure:
    figure = Figure(figsize=(9, 4.6))
    axes = figure.add_axes((0.48, 0.01, 0.51, 0.92), xscale="log", xlim=(0.7, 64), frame_on=False)
    margin = {"transform": axes.get_yaxis_transform(), "va": "center"}
    axes.text(-0.92, -1.4, "Speed-up on an H100", weight="bold", **margin)
    axes.text(-0.46, -1.4, "over", color=GREY, **margin)
    y = 0.0
    for workload, bars in BARS.items():
        axes.axhline(y - 0.7, xmin=-0.92, color="#d1d9e0", linewidth=0.8, clip_on=False)
        axes.text(-0.92, y, workload, **margin)
        for bar in bars:
            mean, *worst = map(float, speedups(bar))
            axes.text(-0.46, y, bar.peer, color=GREY, **margin)
            axes.barh(y, mean - 1, left=1, color=GAIN)
            axes.text(max(mean, 1) * 1.07, y, label(bar), va="center")
            for x in worst:
                axes.plot(x, y, "o", markersize=4, color=LOSS if x < 1 else "black")
            y += 1
        y += 0.4
    ticks = [1, 2, 4, 8, 16, 32]
    axes.set_xticks(ticks, [f"{tick}\N{MULTIPLICATION SIGN}" for tick in ticks], color=GREY)
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.set(ylim=(y - 0.7, -0.7), yticks=[])
    axes.minorticks_off()
    axes.xaxis.tick_top()
    return figure


def page() -> str:
    """The README, with the chart's figures as its alternative text."""
    lines = [
        f"{workload}: {'; '.join(f'{label(bar)} over {bar.peer}' for bar in bars)}."
        for workload, bars in BARS.items()
    ]
    image = "\n".join(["![Speed-ups on an H100.", *lines]) + f"]({CHART})"
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    return re.sub(rf"!\[[^]]*\]\({CHART}\)", image, readme)


if __name__ == "__main__":
    draw().savefig(ROOT / CHART, dpi=130)
    (ROOT / "README.md").write_text(page(), encoding="utf-8")
