"""Libraries that can lag behind the newest JAX. Their tests may be skipped there, but not everywhere."""

import importlib
import importlib.util

import pytest


def require(name):
    """Import a module, or skip the test with the cause if it is installed but cannot be imported.

    Call it inside the test. CI's oldest environment passes `--no-skips`, so the test always runs there.
    """
    is_installed = importlib.util.find_spec(name.partition(".")[0]) is not None
    try:
        return importlib.import_module(name)
    except Exception as error:
        if not is_installed:
            raise
        pytest.skip(f"{name} cannot be imported: {type(error).__name__}: {error}")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail every test or module that would be skipped")


def _fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"--no-skips forbids this. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)
