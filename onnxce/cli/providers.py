from onnxce.cli.options import Json
from onnxce.cli.terminal import show_json, show_table


def run(json: Json = False) -> None:
    """List what can run here, and how to install the rest."""
    from onnxce.runtime.survey import survey

    found = survey()
    if json:
        show_json({"providers": [provider._asdict() for provider in found]})
        return
    rows = [
        (name, "simulated" if simulated else "yes" if available else "no", target, detail)
        for name, available, simulated, target, detail in found
    ]
    show_table(["provider", "runs here", "target", "full name, or how to get it"], rows)
