"""Results as rows of text, the same in the terminal and on a page."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnxce.verification.report import Lowerings, Report

Row = tuple[str, ...]
Figures = Mapping[str, Any]

CHECK_HEADINGS = ("inputs", "output", "got", "want", "worst error", "of tolerance", "result")
ATTEMPT_HEADINGS = ("lowering", "loads", "right", "nodes", "detail")
TENSOR_HEADINGS = ("#", "node", "operator", "tensor", "error", "own error", "status")
_MOST_NODES_NAMED = 8


def number(value: float | None, digits: int = 6) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.{digits}g}"


def percent(part: float | None) -> str:
    return "-" if part is None else f"{part:.2%}"


def points(change: float) -> str:
    return f"{change * 100:+.2f}"


def interval(ends: Sequence[float] | None, written: Callable[[float], str] = "{:+.3g}".format) -> str:
    return "-" if ends is None else " to ".join(map(written, ends))


def file_size(size: int) -> str:
    power = min(max((len(str(size)) - 1) // 3, 1), 3)
    return f"{size / 1000**power:.4g} {' kMG'[power]}B"


def first_of(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def describe_placement(placement: Mapping[str, int], simulated: bool) -> str:
    nodes = ", ".join(f"{count:,} on {provider}" for provider, count in placement.items())
    return nodes + (" (simulated on the CPU)" if simulated else "")


def check_rows(report: "Report") -> list[Row]:
    rows: list[Row] = []
    for check in report.checks:
        values = number(check.got), number(check.want), number(check.error, 2), number(check.ratio, 2)
        rows.append((check.family, check.output, *values, f"{'ok' if check.passed else 'FAIL'}  {check.note}".strip()))
    return rows


def attempt_rows(result: "Lowerings") -> list[Row]:
    rows: list[Row] = []
    for attempt in result.attempts:
        report = attempt.report
        if report is None:
            rows.append((attempt.lowering, "no", "-", "-", attempt.reason))
            continue
        worst = report.worst
        detail = f"worst: {worst.family}, {worst.output}: got {number(worst.got)}, want {number(worst.want)}"
        right = "yes" if report else f"NO ({len(report.failures)} of {len(report.checks)} checks fail)"
        nodes = describe_placement(report.placement, report.simulated)
        rows.append((attempt.lowering, "yes", right, nodes, f"{detail}  {worst.note}".strip()))
    return rows


def _loss(result: Figures) -> str:
    if (error := result.get("loss_standard_error_by_unit")) is None:
        return number(result["loss"])
    return f"{number(result['loss'])} (standard error {number(error, 2)}, over {result['units']:,} {result['unit']}s)"


def _count(result: Figures) -> str:
    return number(result["count"]) + (f" scored, {result['unscored']:,} unscored" if "unscored" in result else "")


def _windows(result: Figures) -> str:
    each = "each " if result["bos_each_window"] else ""
    start = "" if result["bos"] is None else f", {each}after token {result['bos']}"
    return f"context {result['context']:,}, stride {result['stride']:,}{start}"


def _kl(result: Figures) -> str:
    percentiles = ", ".join(f"p{rank} {number(value, 3)}" for rank, value in result["kl_percentiles"].items())
    return f"{number(result['kl'])} ({percentiles})"


def _change(result: Figures, figure: str) -> str:
    ends = result.get(f"{figure}_change_interval")
    change = f"{result[f'{figure}_change']:+.6g} from {number(result[f'baseline_{figure}'])}"
    return change + (f" (95% interval {interval(ends)})" if ends else "")


def _accuracy_change(result: Figures) -> str:
    ends = result["accuracy_change_interval"]
    change = f"{points(result['accuracy_change'])} points"
    change += f" (95% interval {interval(ends, points)})" if ends else ""
    return f"{change}; {result['turned_right']:,} turned right, {result['turned_wrong']:,} wrong"


def speed(per_second: float, digits: int = 3) -> str:
    """So that a slow run does not show as 0."""
    return f"{float(number(per_second, digits)):,.10g}"


def _throughput(result: Figures) -> str:
    resumed = f"{result['resumed_rows']:,} from the checkpoint"
    if result["resumed_rows"] == result["count"]:
        return f"all {resumed}"
    positions = "tokens" if "tokens" in result else "rows"
    taken = f"{speed(result['rows_per_second'])} {positions}/s over {result['seconds']:.1f} s"
    return f"{taken}, after {resumed}" if result["resumed_rows"] else taken


def describe_device(result: Figures, prefix: str = "") -> str:
    device, provider = result[f"{prefix}device"], result[f"{prefix}provider"]
    if provider == "CPUExecutionProvider":
        return str(device)
    if not (batches := result.get(f"{prefix}checked_batches")):
        return f"{device} of {provider}; not checked against the CPU"
    checked_count, error, kl = (result[f"{prefix}{key}"] for key in ("checked_count", "device_error", "device_kl"))
    part = number(100 * checked_count / result["count"], 3)
    checked = f"{batches:,} {'batches' if batches > 1 else 'batch'}, {part}% of the count"
    return f"{device} of {provider}; checked against the CPU on {checked}: error {number(error, 2)}, KL {number(kl, 3)}"


# For each key that a result may have: the name of its line, and the line's text.
_Line = tuple[str, Callable[[Figures], str]]
FIGURES: dict[str, _Line] = {
    "perplexity": ("perplexity", lambda result: number(result["perplexity"]) + " (pseudo)" * ("masked" in result)),
    "word_perplexity": ("word perplexity", lambda result: number(result["word_perplexity"])),
    "bits_per_byte": ("bits per byte", lambda result: number(result["bits_per_byte"])),
    "loss": ("loss", _loss),
    "accuracy": ("accuracy", lambda result: f"{percent(result['accuracy'])} ({result['correct']:,} right)"),
    "top_k_accuracy": ("top-{top_k} accuracy", lambda result: percent(result["top_k_accuracy"])),
    "macro_f1": ("macro F1", lambda result: percent(result["macro_f1"])),
    "mean_iou": ("mean IoU", lambda result: percent(result["mean_iou"])),
    "auroc": (
        "AUROC",
        lambda result: number(result["auroc"], 4) + (", of all labels pooled" if "per_label" in result else ""),
    ),
    "calibration_error": ("calibration error", lambda result: number(result["calibration_error"], 3)),
    "count": ("count", _count),
    "documents": ("documents", lambda result: f"{result['documents']:,}, each scored alone"),
    "joined_rows": ("rows", lambda result: f"{result['joined_rows']:,}, joined into running text"),
    "truncated": ("texts cut", lambda result: f"{result['truncated']:,}, to {result['max_tokens']:,} tokens"),
    "context": ("windows", _windows),
    "kl": ("kl", _kl),
    "top1_agreement": ("top-1 agreement", lambda result: percent(result["top1_agreement"])),
    "loss_change": ("loss change", lambda result: _change(result, "loss")),
    "accuracy_change": ("accuracy change", _accuracy_change),
    "perplexity_change": ("perplexity change", lambda result: _change(result, "perplexity")),
}
RUN_INFO: dict[str, _Line] = {
    "batch_size": ("batch size", lambda result: number(result["batch_size"])),
    "rows_per_second": ("throughput", _throughput),
    "placement": ("nodes", lambda result: describe_placement(result["placement"], result["simulated"])),
    "loss_placement": ("loss ran", lambda result: f"apart, {describe_placement(result['loss_placement'], False)}"),
    "device": ("device", describe_device),
    "baseline_device": ("baseline's device", lambda result: describe_device(result, "baseline_")),
    "head": ("head", lambda result: result["head"]),
}


def headline(result: Figures, keys: Iterable[str] = (*FIGURES, *RUN_INFO)) -> list[Row]:
    """An evaluation's main figures, as pairs of name and value."""
    is_certain = result.get("class_count", math.inf) <= result.get("top_k", 0)  # Every class is among the top k.
    hidden = "top_k_accuracy" if is_certain else None
    lines = ((FIGURES | RUN_INFO)[key] for key in keys if result.get(key) is not None and key != hidden)
    return [(name.format_map(result), text(result)) for name, text in lines]


def lossiest(tensors: Sequence[Figures], most: int) -> list[tuple[int, Figures]]:
    """Those of highest own error, with their numbers, in the graph's order."""
    return sorted(sorted(enumerate(tensors), key=lambda each: -(each[1]["own_error"] or 0))[:most])


def tensor_rows(numbered: Sequence[tuple[int, Figures]]) -> list[Row]:
    rows: list[Row] = []
    for place, each in numbered:
        errors = number(each["error"], 2), number(each["own_error"], 2)
        rows.append((str(place), each["node"], each["op_type"], each["tensor"], *errors, each["status"]))
    return rows


def diagnosis_rows(result: Figures) -> list[Row]:
    first, tensors = result["first"], result["tensors"]
    reference = ("the baseline on " if result["has_baseline"] else "") + result["baseline_provider"]
    kl = "" if result["kl"] is None else f"; kl {number(result['kl'], 3)}"
    rows: list[Row] = [
        ("batch", f"{result['batch_size']:,} examples from number {result['row']:,}; the rest is not compared"),
        ("device", result["device"]),
        ("nodes", describe_placement(result["placement"], result["simulated"])),
        ("outputs", f"error {number(result['output_error'], 2)} in {result['output']!r}{kl}"),
    ]
    if skipped := sum(each["error"] is None for each in tensors):
        rows.append(("not measured", f"{skipped:,} tensors, which the device does not give when they are cut out"))
    if first is None and result["has_baseline"]:
        rows += [("loses most", _node(worst)) for _, worst in lossiest(tensors, 1)]
    if first is not None:
        rows += [("loses most" if result["has_baseline"] else "first", _node(first)), ("cause", first["cause"])]
        if nodes := first.get("nodes"):
            named = first_of(list(map(_node, nodes)), _MOST_NODES_NAMED)
            rows.append(("made by" if result["has_baseline"] else "cut out as", named))
    if result["reproducer"] is not None:
        rows.append(("reproducer", result["reproducer"]))
    if first is not None and not result["has_baseline"]:
        rows.append(("remedy", "`onnxce repair`, with the same data and shape, may mend it"))
    verdict = f"PASS: agrees with {reference}" if result["agrees"] else f"FAIL: departs from {reference}"
    return [*rows, ("verdict", verdict)]


def _node(record: Figures) -> str:
    return f"{record['op_type']} {record['node']!r}"
