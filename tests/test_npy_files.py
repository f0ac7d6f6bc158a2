from contextlib import ExitStack

import numpy as np
import pytest

from onnxce.npy_files import open_npz


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_members_of_an_archive_skip_ahead_independently(tmp_path, save):
    """In some Pythons, such as 3.12.1 and 3.12.3, members of one ZipFile share a position."""
    arrays = {"x": np.arange(80_000.0).reshape(-1, 4), "label": np.arange(20_000)}
    save(tmp_path / "data.npz", **arrays)
    with ExitStack() as resources:
        stored = {name: open_member() for name, open_member in open_npz(tmp_path / "data.npz", resources).items()}
        for start in (5_000, 12_000, 100, 19_990):
            for name, array in arrays.items():
                np.testing.assert_array_equal(stored[name].rows(start, start + 10), array[start : start + 10])
