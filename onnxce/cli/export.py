from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxce.cli.options import (
    ForProvider,
    GraphFlags,
    InputFlags,
    Json,
    LossFlags,
    NoCheck,
    Output,
    gather_settings,
    target_flag,
    text,
)
from onnxce.cli.terminal import say, show_json


def run(
    *,
    config: Annotated[Path | None, Argument(help="A TOML configuration; flags override it.")] = None,
    output: Output,
    tensor: InputFlags,
    loss: LossFlags,
    graph: GraphFlags,
    provider: ForProvider = None,
    test_data: Annotated[Path | None, text("Also write hard inputs and expected outputs here.", "DIR")] = None,
    no_check: NoCheck = False,
    json: Json = False,
) -> None:
    """Write a loss graph."""
    from onnxce.configuration import Configuration
    from onnxce.exporters.export import export_configuration
    from onnxce.exporters.known_faults import report_known_faults
    from onnxce.exporters.softmax import lowering_of
    from onnxce.files import check_output, write_atomically
    from onnxce.verification.board_data import check_beside_test_data, write_test_data

    settings = gather_settings(config, tensor, loss, graph)
    settings |= target_flag(provider, graph.target)
    chosen = Configuration.from_settings(settings)
    if test_data is None or test_data.exists() or output.parent != test_data:
        check_output(output, [config, graph.target])
    if test_data is not None:
        check_beside_test_data(output, test_data)
    model = export_configuration(chosen)
    report_known_faults(chosen, check=not no_check)
    sets = None if test_data is None else write_test_data(model, chosen, test_data)
    write_atomically(output, model.SerializeToString())

    facts = {"target": chosen.target.name, "lowering": lowering_of(chosen), "opset": chosen.opset}
    if json:
        show_json({"path": str(output), **facts, "nodes": len(model.graph.node), "test_data_sets": sets})
        return
    say(f"wrote {output}: " + ", ".join(f"{key} {value}" for key, value in facts.items()))
    if sets is not None:
        say(f"wrote {sets} test data sets to {test_data}")
