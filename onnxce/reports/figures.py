"""Results as rows of text, the same in the terminal and on a page."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxce.verification.lowerings import Trial
    from onnxce.verification.report import Report

Row = tuple[str, ...]

CHECK_HEADINGS = ("inputs", "output", "got", "want", "worst error", "of tolerance", "result")
TRIAL_HEADINGS = ("lowering", "loads", "right", "nodes", "detail")
CLASS_HEADINGS = ("class", "count", "loss", "accuracy", "precision")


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


def headline(result: Mapping[str, Any]) -> list[Row]:
    """An evaluation's main figures, as pairs of name and value."""
    is_text, error = "perplexity" in result, result["loss_standard_error"]
    rows: list[Row] = []
    if is_text:
        rows.append(("perplexity", number(result["perplexity"])))
        if result["bits_per_byte"] is not None:
            rows.append(("bits per byte", number(result["bits_per_byte"])))
    rows += [
        ("loss", number(result["loss"]) + ("" if error is None else f" (standard error {number(error, 2)})")),
        ("accuracy", f"{percent(result['accuracy'])} ({result['correct']:,} right)"),
        (f"top-{result['top_k']} accuracy", percent(result["top_k_accuracy"])),
        ("calibration error", number(result["calibration_error"], 3)),
        ("count", number(result["count"]) + (f" scored, {result['unscored']:,} unscored" if is_text else "")),
    ]
    if is_text:
        start = "" if result["bos"] is None else f", after token {result['bos']}"
        rows.append(("windows", f"context {result['context']:,}, stride {result['stride']:,}{start}"))
    if "kl" in result:
        percentiles = ", ".join(f"p{rank} {number(value, 3)}" for rank, value in result["kl_percentiles"].items())
        rows += [
            ("kl", f"{number(result['kl'])} ({percentiles})"),
            ("top-1 agreement", percent(result["top1_agreement"])),
            ("loss change", f"{result['loss_change']:+.6g} from {number(result['baseline_loss'])}"),
        ]
        if is_text:
            change = f"{result['perplexity_change']:+.6g} from {number(result['baseline_perplexity'])}"
            rows.append(("perplexity change", change))
    resumed = f", after {result['resumed_rows']:,} from the checkpoint" if result["resumed_rows"] else ""
    speed = f"{result['rows_per_second']:,.0f} {'tokens' if is_text else 'rows'}/s"
    return [
        *rows,
        ("throughput", f"{speed} over {result['seconds']:.1f} s{resumed}"),
        ("nodes", describe_placement(result["placement"], result["simulated"])),
        ("head", result["head"]),
    ]


def class_rows(classes: Sequence[Mapping[str, Any]], most: int) -> list[Row]:
    """Every class in order, or if there are too many, those of highest loss."""
    if len(classes) > most:
        classes = sorted(classes, key=lambda entry: -(entry["loss"] or 0))[:most]
    return [
        (
            str(c["class"]),
            number(c["count"]),
            number(c["loss"], 4),
            percent(c["accuracy"]),
            percent(c["precision"]),
        )
        for c in classes
    ]
