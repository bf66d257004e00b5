"""A library that cannot be imported skips its tests, unless skips are forbidden."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.optional import require


def test_a_library_that_lags_skips_with_the_cause(tmp_path, monkeypatch):
    (tmp_path / "lagging.py").write_text("from jax import no_longer_there")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(pytest.skip.Exception, match=r"lagging\.nn cannot be imported: ImportError.*no_longer_there"):
        require("lagging.nn")


def test_a_library_that_is_not_installed_fails():
    with pytest.raises((ModuleNotFoundError, pytest.skip.Exception)) as caught:
        require("not_installed.nn")
    assert caught.type is ModuleNotFoundError


@pytest.mark.parametrize(("flags", "summary"), [([], "3 skipped"), (["--no-skips"], "1 failed, 2 errors")])
def test_no_skips_fails_every_kind_of_skip(flags, summary, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.skip('lags', allow_module_level=True)")
    (tmp_path / "test_functions.py").write_text(
        "import pytest\ndef test_called(): pytest.skip('lags')\n@pytest.mark.skip\ndef test_marked(): pass"
    )
    (tmp_path / "pytest.ini").touch()
    options = ["-q", "-p", "tests.optional", "--disable-plugin-autoload", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options, *flags, "-c", tmp_path / "pytest.ini", tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1].startswith(f"{summary} in ")
