"""Results as rows of text, the same in the terminal and on a page."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxce.verification.lowerings import Trial
    from onnxce.verification.report import Report

Row = tuple[str, ...]
Figures = Mapping[str, Any]

CHECK_HEADINGS = ("inputs", "output", "got", "want", "worst error", "of tolerance", "result")
TRIAL_HEADINGS = ("lowering", "loads", "right", "nodes", "detail")


def number(value: float | None, digits: int = 6) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.2%}"


def describe_placement(placement: Mapping[str, int], simulated: bool) -> str:
    nodes = ", ".join(f"{count:,} on {provider}" for provider, count in placement.items())
    return nodes + (" (simulated on the CPU)" if simulated else "")


def check_rows(report: "Report") -> list[Row]:
    return [
        (
            check.family,
            check.output,
            number(check.got),
            number(check.want),
            number(check.error, 2),
            number(check.ratio, 2),
            f"{'ok' if check.passed else 'FAIL'}  {check.note}".strip(),
        )
        for check in report.checks
    ]


def trial_rows(trials: "Sequence[Trial]") -> list[Row]:
    rows: list[Row] = []
    for trial in trials:
        report = trial.report
        if report is None:
            rows.append((trial.lowering, "no", "-", "-", trial.reason))
            continue
        worst = report.worst
        detail = f"worst: {worst.family}, {worst.output}: got {number(worst.got)}, want {number(worst.want)}"
        right = "yes" if report else f"NO ({len(report.failures)} of {len(report.checks)} checks fail)"
        nodes = describe_placement(report.placement, report.simulated)
        rows.append((trial.lowering, "yes", right, nodes, f"{detail}  {worst.note}".strip()))
    return rows


def _loss(result: Figures) -> str:
    error = result.get("loss_standard_error")
    return number(result["loss"]) + ("" if error is None else f" (standard error {number(error, 2)})")


def _count(result: Figures) -> str:
    return number(result["count"]) + (f" scored, {result['unscored']:,} unscored" if "unscored" in result else "")


def _windows(result: Figures) -> str:
    start = (
        "" if result["bos"] is None else f", {'each ' * result.get('bos_each_window', 0)}after token {result['bos']}"
    )
    return f"context {result['context']:,}, stride {result['stride']:,}{start}"


def _kl(result: Figures) -> str:
    percentiles = ", ".join(f"p{rank} {number(value, 3)}" for rank, value in result["kl_percentiles"].items())
    return f"{number(result['kl'])} ({percentiles})"


def _change(result: Figures, figure: str) -> str:
    return f"{result[f'{figure}_change']:+.6g} from {number(result[f'baseline_{figure}'])}"


def _throughput(result: Figures) -> str:
    resumed = f", after {result['resumed_rows']:,} from the checkpoint" if result["resumed_rows"] else ""
    speed = f"{result['rows_per_second']:,.0f} {'tokens' if 'tokens' in result else 'rows'}/s"
    return f"{speed} over {result['seconds']:.1f} s{resumed}"


def _device(result: Figures, whose: str = "") -> str:
    device, kl = result[f"{whose}device"], result.get(f"{whose}device_kl")
    if result[f"{whose}provider"] == "CPUExecutionProvider":
        return str(device)
    check = (
        "not tried on the CPU" if kl is None else f"{whose}device_kl {number(kl, 3)} from the CPU on the first batch"
    )
    return f"{device} of {result[f'{whose}provider']}; {check}"


# For each key that a result may have: the name of its line, and the line's text.
_HEADLINE: dict[str, tuple[str, Callable[[Figures], str]]] = {
    "perplexity": ("perplexity", lambda result: number(result["perplexity"])),
    "word_perplexity": ("word perplexity", lambda result: number(result["word_perplexity"])),
    "bits_per_byte": ("bits per byte", lambda result: number(result["bits_per_byte"])),
    "loss": ("loss", _loss),
    "accuracy": ("accuracy", lambda result: f"{percent(result['accuracy'])} ({result['correct']:,} right)"),
    "top_k_accuracy": ("top-{top_k} accuracy", lambda result: percent(result["top_k_accuracy"])),
    "macro_f1": ("macro F1", lambda result: percent(result["macro_f1"])),
    "mean_iou": ("mean IoU", lambda result: percent(result["mean_iou"])),
    "auroc": ("AUROC", lambda result: number(result["auroc"], 4) + ", of all labels pooled" * ("per_label" in result)),
    "calibration_error": ("calibration error", lambda result: number(result["calibration_error"], 3)),
    "count": ("count", _count),
    "documents": ("documents", lambda result: f"{result['documents']:,}, each scored alone"),
    "joined_rows": ("rows", lambda result: f"{result['joined_rows']:,}, joined into running text"),
    "truncated": ("texts cut", lambda result: f"{result['truncated']:,}, to {result['max_tokens']:,} tokens"),
    "context": ("windows", _windows),
    "kl": ("kl", _kl),
    "top1_agreement": ("top-1 agreement", lambda result: percent(result["top1_agreement"])),
    "loss_change": ("loss change", lambda result: _change(result, "loss")),
    "perplexity_change": ("perplexity change", lambda result: _change(result, "perplexity")),
    "batch_size": ("batch size", lambda result: number(result["batch_size"])),
    "rows_per_second": ("throughput", _throughput),
    "placement": ("nodes", lambda result: describe_placement(result["placement"], result["simulated"])),
    "loss_placement": ("loss ran", lambda result: f"apart, {describe_placement(result['loss_placement'], False)}"),
    "device": ("device", _device),
    "baseline_device": ("baseline's device", lambda result: _device(result, "baseline_")),
    "head": ("head", lambda result: result["head"]),
}


def headline(result: Figures) -> list[Row]:
    """An evaluation's main figures, as pairs of name and value."""
    is_certain = result.get("class_count", math.inf) <= result.get("top_k", 0)  # Every class is among the top k.
    hidden = "top_k_accuracy" if is_certain else None
    lines = (line for key, line in _HEADLINE.items() if result.get(key) is not None and key != hidden)
    return [(name.format_map(result), text(result)) for name, text in lines]
