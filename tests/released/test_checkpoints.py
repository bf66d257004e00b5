"""The Orbax checkpoints that the releases wrote still load, with every leaf."""

import shutil

import pytest

from tests.interop.test_orbax import as_padded, assert_same, load
from tests.optional import require
from tests.released import FOLDER, RELEASES
from tests.released.checkpoints import SAVED_ON, arrays, everything


@pytest.fixture
def copy_of(tmp_path):
    """A manager may write to the folder that it opens."""
    return lambda release, name: shutil.copytree(FOLDER / release / name, tmp_path / name)


@pytest.mark.parametrize("release", RELEASES)
def test_plain_orbax_reads_the_padded_data(release, copy_of):
    restore = require("orbax.checkpoint").args.StandardRestore
    found = load(copy_of(release, "padded"), as_padded(arrays(2, SAVED_ON)), restore)
    assert_same(found, as_padded(arrays(1, SAVED_ON)))


@pytest.mark.parametrize("grid", [SAVED_ON, (3, 1)])
@pytest.mark.parametrize("release", RELEASES)
def test_padded_leaves_load_on_any_mesh(release, grid, copy_of):
    assert_same(load(copy_of(release, "padded"), arrays(2, grid)), arrays(1, grid))


@pytest.mark.parametrize("grid", [SAVED_ON, (3, 1)])
def test_what_orbax_args_saved_loads_on_any_mesh(grid, copy_of):
    assert_same(load(copy_of("0f7fae9", "orbax_args"), everything(2, grid)), everything(1, grid))
