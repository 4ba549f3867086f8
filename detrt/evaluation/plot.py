"""The latency plot: how often each model stays within each time."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from detrt.core.files import atomic


def plot_latencies(path: Path, latencies: Mapping[str, Sequence[float]], title: str, fps: float | None) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    names = list(latencies)
    for times in latencies.values():
        axes.step([min(times), *sorted(times)], np.linspace(0, 100, len(times) + 1), where="post")
    if fps:
        axes.axvline(1000 / fps, color="grey", linestyle="--")
        names.append(f"one frame period at {fps:g} FPS")
    axes.set(xlabel="frame to boxes (ms)", ylabel="frames done within that time (%)", ylim=(0, 101))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    heading = axes.set_title(title)
    legend = axes.legend(axes.lines, names)
    for text in heading, *legend.get_texts():
        text.set_parse_math(False)  # a $ in a file's name starts no formula
    with atomic(path) as draft:
        figure.savefig(draft)
