"""Which examples' batches a device is checked on."""

from types import SimpleNamespace

import pytest

from onnxce.evaluation.running.sampling import Sampling
from onnxce.evaluation.running.state import State
from onnxce.evaluation.tasks.task import Task


def checked(lengths, seconds_checking):
    sources = [SimpleNamespace(name="", length=length, part=lambda *_: None) for length in lengths]
    task = SimpleNamespace(sources=sources, length=sum(lengths))
    job = SimpleNamespace(checked=[""], checks_everything=False)
    marked = Sampling(job, task, State([], 4, 32, seconds_checking=seconds_checking)).marked(Task.shards(task, 32, 0))
    return [sum(lengths[: shard.file]) + example for shard in marked for example in shard.checked]


@pytest.mark.parametrize("lengths", [[1501], [1000, 0, 501]])
def test_they_are_spread_over_all_the_files_as_far_as_time_allows(lengths):
    assert checked(lengths, 0) == list(range(0, 1501, 100))
    assert checked(lengths, 1e9) == [0, 1500]
