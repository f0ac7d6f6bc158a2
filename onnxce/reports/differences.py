"""What `diff` found, as rows of text."""

from collections.abc import Sequence

from onnxce.reports.figures import Figures, Row, describe_placement, first_of, number

TENSOR_HEADINGS = ("#", "node", "operator", "tensor", "error", "own error", "status")
_MOST_NODES_NAMED = 8


def lossiest(tensors: Sequence[Figures], most: int) -> list[tuple[int, Figures]]:
    """Those of highest own error, with their numbers, in the graph's order."""
    return sorted(sorted(enumerate(tensors), key=lambda each: -(each[1]["own_error"] or 0))[:most])


def tensor_rows(numbered: Sequence[tuple[int, Figures]]) -> list[Row]:
    return [
        (
            str(place),
            t["node"],
            t["op_type"],
            t["tensor"],
            number(t["error"], 2),
            number(t["own_error"], 2),
            t["status"],
        )
        for place, t in numbered
    ]


def findings(result: Figures) -> list[Row]:
    first, tensors = result["first"], result["tensors"]
    reference = f"{'the baseline on ' * result['has_baseline']}{result['baseline_provider']}"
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
    return [
        *rows,
        ("verdict", f"PASS: agrees with {reference}" if result["agrees"] else f"FAIL: departs from {reference}"),
    ]


def _node(record: Figures) -> str:
    return f"{record['op_type']} {record['node']!r}"
