"""Which providers really run here."""

from typing import NamedTuple

import numpy as np

from onnxce.errors import ProviderError
from onnxce.runtime.devices import one_node_model
from onnxce.runtime.providers import KNOWN, Provider, installed_names
from onnxce.runtime.session import Session


class Availability(NamedTuple):
    name: str
    available: bool
    simulated: bool
    target: str
    detail: str


def survey() -> list[Availability]:
    return [availability(name) for name in dict.fromkeys([*KNOWN, *installed_names()])]


def availability(name: str) -> Availability:
    """Try a one-node graph, since a provider can be installed and still not start."""
    target = Provider(name).target.name
    if name not in installed_names():
        return Availability(name, False, False, target, KNOWN[name].install)
    try:
        session = Session(one_node_model(), name)
        session.run(x=np.ones((2, 2), np.float32))
    except ProviderError as error:
        return Availability(name, False, False, target, str(error))
    return Availability(name, True, session.engine.backend.simulated, target, session.provider)
