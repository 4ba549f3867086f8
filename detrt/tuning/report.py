"""The tuning's result: as data, in a few sentences, and as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from detrt.core.options import as_flags
from detrt.evaluation.results import ApChange
from detrt.evaluation.verdict import Judgement
from detrt.tuning.estimates import Estimate
from detrt.tuning.levers import Levers
from detrt.tuning.options import Goal
from detrt.tuning.results import HeldOutResult, SettingResult, SpeedResult, TrialResult, TuneResult
from detrt.tuning.search import Effect, Search
from detrt.tuning.tuner import ChosenVariant

_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 60em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } td, th { padding: .2em .8em; text-align: right; border-bottom: 1px solid #ddd }
td:first-child, th:first-child { text-align: left } img { max-width: 100% }"""


def describe(
    search: Search,
    chosen: ChosenVariant | None,
    goal: Goal,
    *,
    model: str,
    timed_on: str | None,
    report: Path,
    export_flags: Callable[[Levers], str],
) -> TuneResult:
    result = TuneResult(
        model=model,
        max_drop=None if goal.max_latency else goal.budget,
        max_latency=goal.max_latency,
        timed_on=timed_on,
        frames=len(search.original.found),
        chosen=dict(chosen.trial.levers) if chosen else None,
        held_out=_held_out_result(chosen.judgement) if chosen else None,
        speed=chosen.speed if chosen else None,
        report=str(report),
        finished=not search.cut_short,
        levers={title: [_setting_result(each) for each in effects] for title, effects in search.effects.items()},
        bases={title: dict(base.levers) for title, base in search.bases.items()},
        trials=_trial_results(search, chosen, export_flags),
        summary=[],
    )
    result["summary"] = _summary(result)
    return result


def _held_out_result(judgement: Judgement) -> HeldOutResult:
    change = judgement.change
    return HeldOutResult(
        by=judgement.by,
        frames=judgement.frames,
        change=ApChange(ap=change.ap, low=change.low, high=change.high),
        verdict=judgement.verdict,
        text=str(judgement),
    )


def _setting_result(effect: Effect) -> SettingResult:
    return SettingResult(
        levers=dict(effect.levers),
        cost=effect.cost,
        timed=effect.timed,
        loss=effect.estimate.loss,
        error=effect.estimate.error,
    )


def _trial_results(
    search: Search, chosen: ChosenVariant | None, export_flags: Callable[[Levers], str]
) -> list[TrialResult]:
    front = search.front
    return [
        TrialResult(
            levers=dict(trial.levers),
            macs=trial.macs,
            int8_share=trial.int8_share,
            work=trial.work,
            ms=trial.ms,
            loss=search.estimate(trial).loss,
            error=search.estimate(trial).error,
            options=export_flags(trial.levers),
            on_front=trial in front,
            chosen=chosen is not None and trial is chosen.trial,
        )
        for trial in sorted(search.trials, key=lambda trial: -trial.cost)
    ]


def _front(result: TuneResult) -> list[TrialResult]:
    return [trial for trial in result["trials"] if trial["on_front"]]


def _summary(result: TuneResult) -> list[str]:
    if result["speed"] and result["held_out"]:
        flags = next(trial["options"] for trial in result["trials"] if trial["chosen"])
        lines = [
            f"Chose {flags}." if flags else "No variant that was tried did better, so this is the original.",
            f"Accuracy: {result['held_out']['text']}",
            _speed_sentence(result["speed"], result["timed_on"]),
        ]
    else:
        fastest = min(trial["ms"] for trial in _front(result) if trial["ms"] is not None)
        lines = [f"Nothing held {result['max_latency']:g} ms. At its best, the fastest variant took {fastest:.1f}."]
    if not result["finished"]:
        lines.append("The time limit cut the search short. Run it again, or with a longer --time-limit, to go on.")
    return lines


def _speed_sentence(speed: SpeedResult, timed_on: str | None) -> str:
    speed_up = f"{speed['speed_up']:.2f}x"
    if speed["ms"] is None:
        return f"Not timed, as the device is not at hand: {speed_up} less arithmetic, with INT8 at half."
    return f"Speed: {speed['ms']:.1f} ms against {speed['original_ms']:.1f}, {speed_up}, with {timed_on}."


def _loss(entry: TrialResult | SettingResult) -> str:
    return str(Estimate(entry["loss"], entry["error"]))


def front_rows(result: TuneResult) -> list[list[str]]:
    """The table of the front, with its heading."""
    rows = [["export options", "GMAC", "INT8", "ms", "estimated AP loss"]]
    for trial in _front(result):
        name = trial["options"] or "the original"
        if trial["chosen"]:
            name += " (chosen)"
        ms = "-" if trial["ms"] is None else f"{trial['ms']:.1f}"
        rows.append([name, f"{trial['macs'] / 1e9:.3g}", f"{trial['int8_share']:.0%}", ms, _loss(trial)])
    return rows


def _lever_rows(result: TuneResult) -> list[list[str]]:
    def speed_up(share: float | None) -> str:
        return f"{1 / share:.2f}×" if share else "-"

    rows = [["export options", "on top of", "predicted speed-up", "timed", "estimated AP loss"]]
    for title, settings in result["levers"].items():
        base = as_flags(result["bases"][title]) or "the original"
        for each in settings:
            rows.append([as_flags(each["levers"]), base, speed_up(each["cost"]), speed_up(each["timed"]), _loss(each)])
    return rows


def _table(rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    heading, *body = rows
    return f"<table>{line('th', heading)}{''.join(line('td', row) for row in body)}</table>"


def _plot(result: TuneResult) -> str:
    """Loss against cost, as an image element that holds its own data."""
    from matplotlib.figure import Figure

    timed = result["timed_on"] is not None
    tried = [trial for trial in result["trials"] if (trial["ms"] is not None) == timed]
    front = [trial for trial in tried if trial["on_front"]]
    chosen = [trial for trial in tried if trial["chosen"]]

    def costs(trials: Sequence[TrialResult]) -> list[float]:
        return [trial["work"] / 1e9 if trial["ms"] is None else trial["ms"] for trial in trials]

    def losses(trials: Sequence[TrialResult]) -> list[float]:
        return [trial["loss"] for trial in trials]

    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(costs(tried), losses(tried), "o", color="silver", label="tried")
    errors = [trial["error"] for trial in front]
    axes.errorbar(costs(front), losses(front), errors, fmt="o-", elinewidth=0.7, label="the front")
    axes.plot(costs(chosen), losses(chosen), "*", markersize=18, label="chosen")
    if result["max_latency"]:
        axes.axvline(result["max_latency"], color="grey", linestyle="--", label="--max-latency")
    else:
        axes.axhline(result["max_drop"], color="grey", linestyle="--", label="--max-drop")
    axes.set(xlabel="frame to boxes (ms)" if timed else "G multiply-adds, INT8 at half", ylabel="estimated AP loss")
    axes.set_xlim(left=0)
    axes.grid(alpha=0.3)
    axes.legend()

    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    encoded = base64.b64encode(picture.getvalue()).decode()
    return f'<img alt="Loss against cost" src="data:image/svg+xml;base64,{encoded}">'


def page(result: TuneResult) -> str:
    title = escape(f"Tuning of {result['model']}")
    lines = "".join(f"<p>{escape(line)}</p>\n" for line in result["summary"])
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
{lines}<h2>The front</h2>
<p>Losses are estimated on the {result["frames"]} frames that the search chose by, and given with a standard error.
The best of them may flatter, so a variant must fit the budget with half of that to spare.</p>
{_plot(result)}
{_table(front_rows(result))}
<h2>Each lever alone</h2>
<p>A single timing is rough, so the prediction counts multiply-adds, except for INT8 if that was timed.</p>
{_table(_lever_rows(result))}
</html>
"""
