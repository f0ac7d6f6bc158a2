"""Charts, as SVG images that a page can hold inline. No text of the user's is drawn in them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxce.errors import import_extra
from onnxce.verification.report import Report

Records = Sequence[Mapping[str, Any]]

_BLUE, _RED, _GREY = "#2563eb", "#dc2626", "#9ca3af"
_LEAST_RATIO, _GREATEST_RATIO = 1e-6, 1e4
_LEAST_ERROR, _GREATEST_ERROR = 1e-8, 100


def errors_by_family(reports: Mapping[str, Report]) -> str:
    families = list(dict.fromkeys(check.family for report in reports.values() for check in report.checks))
    axes = _axes("worst error ÷ tolerance (clipped)", "", height=1.4 + 0.24 * len(families))
    for (lowering, report), marker in zip(reports.items(), "os^", strict=False):
        ratios = [max((check.ratio for check in report.checks if check.family == name), default=0) for name in families]
        axes.plot(np.clip(ratios, _LEAST_RATIO, _GREATEST_RATIO), families, marker, label=lowering, alpha=0.75)
    axes.axvspan(1, 3 * _GREATEST_RATIO, color=_RED, alpha=0.08, label="beyond tolerance")
    axes.set(xscale="log", xlim=(_LEAST_RATIO / 3, 3 * _GREATEST_RATIO))
    axes.invert_yaxis()
    axes.figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return _image(axes)


def reliability(bins: Records) -> str:
    axes = _axes("confidence", "accuracy")
    confidence, accuracy, count = np.array([[each["confidence"], each["accuracy"], each["count"]] for each in bins]).T
    axes.plot([0, 1], [0, 1], "--", color=_GREY, label="perfectly calibrated")
    axes.plot(confidence, accuracy, color=_BLUE, linewidth=1)
    axes.scatter(confidence, accuracy, 12 + 300 * count / count.sum(), _BLUE, label="model (area: rows)")
    axes.legend(frameon=False, markerscale=0.5)
    return _image(axes)


def loss_by_position(bins: Records) -> str:
    axes = _axes("tokens of context", "mean loss")
    axes.plot([entry["position"] for entry in bins], [entry["loss"] for entry in bins], ".-", color=_BLUE)
    return _image(axes)


def kl_distribution(bins: Records) -> str:
    axes = _axes("KL(baseline ‖ model); the lowest bin holds zero too", "rows")
    upper = np.array([entry["kl_up_to"] for entry in bins])
    axes.bar(upper, [entry["count"] for entry in bins], -0.4 * upper, align="edge", color=_BLUE)
    axes.set_xscale("log")
    return _image(axes)


def quality_against_size(result: Mapping[str, Any], figure: str) -> str:
    """`figure` is the loss or the accuracy. A candidate for which it is not finite has no point."""
    scale, change = (1, "change in loss") if figure == "loss" else (100, "change in accuracy, points")
    axes, own = _axes("file size", change), result["baseline"]
    axes.axhline(0, color=_GREY, linestyle="--", linewidth=1)
    axes.plot(own["model_bytes"], 0, "s", color=_GREY)
    axes.annotate("baseline", (own["model_bytes"], 0), (0, 6), textcoords="offset points", ha="center")
    for place, each in enumerate(result["candidates"], 1):
        value, ends = each[f"{figure}_change"], each[f"{figure}_change_interval"]
        if value is not None and np.isfinite(value):
            point = each["model_bytes"], value * scale
            colour, reach = _BLUE if each["passed"] else _RED, ends and (ends[1] - ends[0]) / 2 * scale
            axes.errorbar(*point, reach, fmt="o" if each["passed"] else "X", color=colour, capsize=3)
            axes.annotate(str(place), point, (7, 0), textcoords="offset points", va="center", color=colour)
    if (limit := result["limits"].get("max_loss_increase" if figure == "loss" else "max_accuracy_drop")) is not None:
        axes.axhline(limit if figure == "loss" else -limit * scale, color=_RED, linestyle=":", label="limit")
        axes.legend(frameon=False)
    axes.margins(0.15)
    return _image(_by_size(axes))


def kl_against_size(result: Mapping[str, Any]) -> str:
    """Of a repair with a baseline."""
    axes, limit = _axes("file size", "KL from the baseline (clipped)"), result["max_kl"]
    styles = {"group": (".", _GREY), "mix": ("o", _BLUE), "given": ("s", _RED), "unconfirmed": ("X", _RED)}
    for kind, (marker, colour) in styles.items():
        if points := [(each["size"], each["kl"]) for each in result["mixes"] if each["kind"] == kind]:
            sizes, kls = zip(*points, strict=True)
            axes.plot(sizes, np.clip(kls, limit / 1e4, _GREATEST_ERROR), marker, color=colour, alpha=0.6, label=kind)
    if result["passed"]:
        axes.plot(result["size"], max(result["kl"], limit / 1e4), "k*", markersize=10, label="delivered")
    axes.axhline(limit, color=_RED, linestyle=":", label="limit")
    axes.set_yscale("log")
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _image(_by_size(axes))


def _by_size(axes: Any) -> Any:
    axes.xaxis.set_major_formatter(import_extra("matplotlib.ticker", "report").EngFormatter("B"))
    axes.locator_params("x", nbins=5)
    axes.set_xlim(left=0)
    return axes


def error_along_graph(tensors: Records, blamed: int | None) -> str:
    axes = _axes("tensor, in the graph's order", "relative error (clipped)")
    for key, style, colour in (("error", "-", _BLUE), ("own_error", ".", _GREY)):
        errors = np.array([np.nan if each[key] is None else each[key] for each in tensors])
        axes.plot(np.clip(errors, _LEAST_ERROR, _GREATEST_ERROR), style, color=colour, label=key.replace("_", " "))
    if blamed is not None:
        axes.axvline(blamed, color=_RED, linewidth=1, label="named")
    axes.set_yscale("log")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _image(axes)


def _axes(across: str, up: str, height: float = 3.2) -> Any:
    figure = import_extra("matplotlib.figure", "report").Figure((4.8, height), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=across, ylabel=up, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _image(axes: Any) -> str:
    svg = io.BytesIO()
    axes.figure.savefig(svg, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
