"""The result of a repair as rows of text."""

from collections.abc import Sequence

from onnxce.reports.figures import Figures, Row, describe_placement, first_of, number

_MOST_NODES = 200


def tables(result: Figures) -> dict[str, tuple[Sequence[str], list[Row]]]:
    """Headings and rows, by title. Each further node or attempt has a row of its own."""
    changes: list[Row] = []
    for change in result["changes"]:
        exact = "yes" if change["exact"] else "no"
        changes.append((change["rule"], exact, first_of(change["nodes"], _MOST_NODES), change["cause"], change["does"]))
    remaining: list[Row] = []
    for fault in result["remaining"]:
        nodes = first_of([f"{each['op_type']} {each['node']!r}" for each in fault["nodes"]], _MOST_NODES)
        first, *further = fault["tried"] or ["no rule applies" if nodes else "-"]
        remaining += [(fault["cause"], nodes or "-", first), *(("", "", each) for each in further)]
    return {
        "Changes": (("rule", "exact", "nodes", "fault", "change"), changes),
        "What remains": (("remains", "nodes", "tried"), remaining),
    }


def summary(result: Figures) -> list[Row]:
    """The verdict is last."""
    shapes = ", ".join(f"{name} {' x '.join(map(str, shape))}" for name, shape in result["shapes"].items())
    folded = f"; {len(result['folded']):,} nodes that only compute shapes are folded" if result["folded"] else ""
    rows: list[Row] = [("shape", shapes + folded)] if shapes else []
    for name, suffix in ("before", "_before"), ("after", ""):
        if (error := result[f"error{suffix}"]) is not None:
            kl = "" if result[f"kl{suffix}"] is None else f"; kl {number(result[f'kl{suffix}'], 3)}"
            rows.append((name, f"error {number(error, 2)}{kl}"))
    if result["cpu_error"] is not None:
        rows.append(("on the CPU", f"error {number(result['cpu_error'], 2)} from the original"))
    rows.append(("device", f"{result['device']} of {result['provider']}"))
    if result["reproducer"] is not None:
        rows.append(("reproducer", result["reproducer"]))
    if not result["passed"]:
        return [*rows, ("verdict", "FAIL: the model is not repaired, and none is written")]
    rows.append(("nodes", describe_placement(result["placement"], result["simulated"])))
    rows.append(("ran there", f"{result['checked_batches']:,} of the data's {result['batches']:,} batches"))
    unseen = f"{result['held_out']:,} example{'s' * (result['held_out'] > 1)}"
    agrees = f"agrees with the CPU on {unseen} that the search never saw"
    return [*rows, ("verdict", f"PASS: {result['output']} {agrees}")]
