"""The result of a repair as rows of text."""

from collections import Counter
from collections.abc import Iterator, Sequence

from onnxce.reports.figures import Figures, Row, describe_placement, file_size, first_of, number

_MOST_NODES = 200


def tables(result: Figures, most_tensors: int = _MOST_NODES) -> dict[str, tuple[Sequence[str], list[Row]]]:
    """Headings and rows, by title. Each further node or attempt has a row of its own."""
    raised: list[Row] = [
        (change["rule"], change["does"], change["cause"], first_of(change["tensors"], most_tensors))
        for change in result["changes"]
        if "tensors" in change
    ]
    changes: list[Row] = []
    for change in (each for each in result["changes"] if "tensors" not in each):
        exact = "yes" if change["exact"] else "no"
        changes.append((change["rule"], exact, first_of(change["nodes"], _MOST_NODES), change["cause"], change["does"]))
    remaining: list[Row] = []
    for fault in result["remaining"]:
        nodes = first_of([f"{each['op_type']} {each['node']!r}" for each in fault["nodes"]], _MOST_NODES)
        first, *further = fault["tried"] or ["no rule applies" if nodes else "-"]
        remaining += [(fault["cause"], nodes or "-", first), *(("", "", each) for each in further)]
    return {
        "Raised tensors": (("rule", "change", "why", "tensors"), raised),
        "Changes": (("rule", "exact", "nodes", "fault", "change"), changes),
        "What remains": (("remains", "nodes", "tried"), remaining),
    }


def summary(result: Figures) -> list[Row]:
    """The verdict is last."""
    shapes = ", ".join(f"{name} {' x '.join(map(str, shape))}" for name, shape in result["shapes"].items())
    folded = f"; {len(result['folded']):,} nodes that only compute shapes are folded" if result["folded"] else ""
    rows: list[Row] = [("shape", shapes + folded)] if shapes else []
    rows += _against_baseline(result) if "baseline_model" in result else _against_cpu(result)
    rows.append(("device", f"{result['device']} of {result['provider']}"))
    if result["reproducer"] is not None:
        rows.append(("reproducer", result["reproducer"]))
    if not result["passed"]:
        return [*rows, ("verdict", "FAIL: the model is not repaired, and none is written")]
    if result["placement"] is not None:
        rows.append(("nodes", describe_placement(result["placement"], result["simulated"])))
    unit = result.get("unit", "example" + "s" * (result["held_out"] > 1))
    unseen = f"{result['held_out']:,} {unit} that the search never saw"
    if "baseline_model" in result:
        holds = f"is within a KL of {result['max_kl']:g}"
        holds = holds if result["changes"] or result["shapes"] else f"is unchanged, and {holds.removeprefix('is ')}"
    else:
        holds = "agrees with the CPU"
        rows.append(("ran there", f"{result['checked_batches']:,} of the data's {result['batches']:,} batches"))
    return [*rows, ("verdict", f"PASS: {result['output']} {holds} on {unseen}")]


def _against_cpu(result: Figures) -> Iterator[Row]:
    for name, suffix in ("before", "_before"), ("after", ""):
        if (error := result[f"error{suffix}"]) is not None:
            kl = "" if result[f"kl{suffix}"] is None else f"; kl {number(result[f'kl{suffix}'], 3)}"
            yield name, f"error {number(error, 2)}{kl}"
    if result["cpu_error"] is not None:
        yield "on the CPU", f"error {number(result['cpu_error'], 2)} from the original"


def _against_baseline(result: Figures) -> Iterator[Row]:
    if result["kl_before"] is None:
        return
    place = ", on the CPU" * (result["before_is_on_cpu"] and bool(result["shapes"]))
    before = f"KL {number(result['kl_before'], 3)}; {file_size(result['size_before'])}"
    yield "before", f"{before}; {result['speed_before']:,.1f} {result['unit']} a second{place}"
    size = f"{file_size(result['size'])} ({result['size'] / result['size_before']:.2f}x)"
    if result["passed"]:
        ends = " to ".join(number(end, 3) for end in result["kl_interval"])
        speed = f"{result['speed']:,.1f} {result['unit']} a second"
        yield "after", f"KL {number(result['kl'], 3)} (95% interval {ends}); {size}; {speed}"
        for name, counts in (pair for pair in result["precisions"].items() if pair[1]):
            yield name, ", ".join(f"{count:,} in {precision}" for precision, count in Counter(counts).most_common())
    else:
        yield "best", f"KL {number(result['kl'], 3)}, which is rough and not confirmed; about {size}"
    yield "search", f"{result['evaluations']} evaluation{'s' * (result['evaluations'] > 1)}, {result['seconds']:,.0f} s"
