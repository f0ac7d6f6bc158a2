"""Which examples' batches a device is checked on."""

from types import SimpleNamespace

import pytest

from onnxce.data.dataset import Dataset, Source
from onnxce.evaluation.job import State, Totals
from onnxce.evaluation.sampling import Sampling


def checked(lengths, seconds_checking):
    data = Dataset(None, [Source("", length, lambda *_: None, None) for length in lengths], None)
    job = SimpleNamespace(checked=[""], checks_everything=False)
    tasks = Sampling(job, data, State(Totals(seconds_checking=seconds_checking), 4, 32)).marked(data.shards(32))
    return [sum(lengths[: task.shard.file]) + example for task in tasks for example in task.checked]


@pytest.mark.parametrize("lengths", [[1501], [1000, 0, 501]])
def test_they_are_spread_over_all_the_files_as_far_as_time_allows(lengths):
    assert checked(lengths, 0) == list(range(0, 1501, 100))
    assert checked(lengths, 1e9) == [0, 1500]
