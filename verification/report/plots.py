"""The page's plots, as inline SVG that takes its text colour from the page."""

import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from verification.results.audits import Audit
from verification.results.records import Benchmark, BenchmarkRow, Experiment, TrainingRun

INK = "#010203"  # replaced by the page's own colour
STYLE: Any = {
    **dict.fromkeys(
        ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), INK
    ),
    "svg.fonttype": "none",
    "svg.hashsalt": "bnverify",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "grid.alpha": 0.25,
}
# Each series has a marker of its own, so that colour is never the only cue.
LOOKS = list(
    zip(("#2f81f7", "#e08a00", "#1fa774", "#8b949e", "#d661a8", "#a371f7"), "os^xDv", strict=True)
)


class Plot:
    def __init__(self, figure: Figure, names: list[str]) -> None:
        self.figure, self.svg = figure, Markup()
        self.looks: dict[str, Any] = {
            name: {"color": colour, "marker": marker, "markersize": 5}
            for name, (colour, marker) in zip(names, cycle(LOOKS))
        }


@contextmanager
def _plot(height: float, names: list[str], description: str) -> Iterator[Plot]:
    with matplotlib.rc_context(STYLE):
        plot = Plot(Figure((11, height), layout="constrained"), names)
        yield plot
        handles = [matplotlib.lines.Line2D([], [], **look) for look in plot.looks.values()]
        plot.figure.legend(handles, names, loc="outside upper center", ncols=min(len(names), 5))
        text = io.StringIO()
        plot.figure.savefig(
            text,
            format="svg",
            transparent=True,
            metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
        )
    svg = text.getvalue().partition("<svg")[2].replace(INK, "currentColor")
    # Its style sheet would apply to the whole page.
    svg = re.sub(r"<style.*?</style>", "", svg, count=1, flags=re.DOTALL)
    plot.svg = Markup('<svg role="img" aria-label="{}"').format(description) + Markup(svg)


def _subjects(records: Sequence[TrainingRun | BenchmarkRow]) -> list[str]:
    return list(dict.fromkeys(record.subject for record in records))


def learning_curves(experiment: Experiment) -> Markup:
    """The mean over seeds, in a band from the lowest to the highest."""
    runs, epochs = experiment.runs, np.arange(experiment.epochs) + 1
    titles = {
        "loss": "training loss",
        "accuracy": "training accuracy",
        "test_accuracy": "test accuracy",
    }
    with _plot(3.2, _subjects(runs), "Loss and accuracy by epoch") as plot:
        for axes, (key, title) in zip(plot.figure.subplots(1, 3), titles.items(), strict=True):
            for name, look in plot.looks.items():
                values = np.array([getattr(run, key) for run in runs if run.subject == name], float)
                axes.plot(epochs, values.mean(0), **look)
                axes.fill_between(
                    epochs, values.min(0), values.max(0), color=look["color"], alpha=0.15, lw=0
                )
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.grid()
    return plot.svg


def speed(benchmark: Benchmark) -> Markup:
    rows = benchmark.rows
    labels = [f"{row.model} {tuple(row.shape)} {row.layout.replace('_', '-')}" for row in rows]
    inputs = list(dict.fromkeys(labels))
    panels = [
        (operation, "ratio", operation)
        for operation in dict.fromkeys(row.operation for row in rows)
    ]
    panels.append(("forward+backward", "kept_for_backward", "kept for backward"))
    with _plot(
        1.4 + 0.36 * len(inputs), _subjects(rows), "Time as a ratio to torch's, and memory"
    ) as plot:
        for axes, (operation, key, title) in zip(
            plot.figure.subplots(1, len(panels), sharey=True), panels, strict=True
        ):
            for row, label in zip(rows, labels, strict=True):
                if row.operation == operation and getattr(row, key) is not None:
                    nudge = (list(plot.looks).index(row.subject) / len(plot.looks) - 0.4) / 2
                    axes.plot(
                        getattr(row, key), inputs.index(label) + nudge, **plot.looks[row.subject]
                    )
            if key == "ratio":
                axes.set(xscale="log", xlabel="time / torch's")
                axes.xaxis.set(
                    major_formatter="{x:g}", minor_formatter=matplotlib.ticker.NullFormatter()
                )
                axes.axvline(1, color=INK, lw=0.6)
            else:
                axes.set(xlim=0, xlabel="memory / input's")
            axes.set(
                title=title,
                yticks=range(len(inputs)),
                yticklabels=inputs,
                ylim=(len(inputs) - 0.5, -0.5),
            )
            axes.grid()
    return plot.svg


def drift(audit: Audit) -> Markup:
    layers = [layer for layer in audit.layers if layer.drift is not None]
    views = {"earlier layers on batch statistics": "drift", "plain eval": "drift_in_eval"}
    with _plot(3.6, list(views), "Drift by layer, in the model's order") as plot:
        axes = plot.figure.subplots()
        for order, (name, key) in enumerate(views.items()):
            values = np.array([getattr(layer, key) for layer in layers], float)
            axes.plot(values, lw=1, ls=("-", "--")[order], zorder=3 - order, **plot.looks[name])
        step = -(-len(layers) // 60)
        labels = [layer.name[-28:] for layer in layers][::step]
        axes.set_xticks(range(0, len(layers), step), labels, rotation=90 * (len(layers) > 8))
        if max(max(x.drift or 0, x.drift_in_eval or 0) for x in layers) > 5:
            axes.set_yscale("symlog", linthresh=1)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set(ylim=0, ylabel="drift, in stds")
        axes.grid()
    return plot.svg


def stored_against_measured(audit: Audit) -> Markup:
    worst = sorted((x for x in audit.layers if x.statistics), key=lambda x: -(x.drift or 0))
    with _plot(5.4, ["a channel"], "Stored against measured statistics") as plot:
        grid = plot.figure.subplots(2, len(worst), squeeze=False)
        for column, layer in zip(grid.T, worst, strict=True):
            for axes, (kind, word) in zip(column, (("mean", "mean"), ("var", "std")), strict=True):
                pair = np.array(
                    [layer.statistics[f"{side}_{kind}"] for side in ("measured", "stored")]
                )
                axes.plot(
                    *(np.sqrt(abs(pair)) if kind == "var" else pair),
                    lw=0,
                    **plot.looks["a channel"],
                )
                axes.axline((0, 0), slope=1, color=INK, lw=0.6)
                axes.set(xlabel=f"measured {word}", ylabel=f"stored {word}")
            column[0].set_title(layer.name[-44:])
    return plot.svg
