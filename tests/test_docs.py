"""Every snippet and docstring example runs, and what the manual says of the source is true."""

import doctest
import inspect
import operator
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.masking import coverage

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_snippets_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    exec(compile(code, page, "exec"), {})


def public_names():
    for name in rs.__all__:
        inner = getattr(getattr(rs, name), "__all__", None)
        yield from [f"{name}.{one}" for one in inner] if inner else [name]


@pytest.mark.parametrize("name", list(public_names()))
def test_public_name_has_an_example_that_runs_and_is_in_the_manual(name):
    names = {"rs": rs, "jax": jax, "jnp": jnp, "np": np, "eqx": eqx}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(operator.attrgetter(name)(rs), name, module=False, globs=names):
        runner.run(test)
    assert runner.tries and not runner.failures
    assert f"`rs.{name}" in PAGES["api.md"]
    assert any(f"rs.{name}" in text for page, text in PAGES.items() if page != "api.md")


def test_the_signatures_in_the_manual_are_current():
    listed = re.findall(r"`rs\.([\w.]+)(\(.*?\))`", PAGES["api.md"])
    assert len(listed) > 25
    for name, text in listed:
        parameters = inspect.signature(operator.attrgetter(name)(rs)).parameters.values()
        assert text == str(inspect.Signature([one.replace(annotation=one.empty) for one in parameters])), name


def test_the_table_of_rules_is_current():
    assert coverage.table() in PAGES["masking.md"]


def test_folders_import_only_what_the_manual_allows():
    rows = re.findall(r"^\| (`_\w+`|`\w+\.py`.*?) \|.*\|(.*)\|$", PAGES["architecture.md"], re.MULTILINE)
    allowed = {part: {part, *re.findall(r"_\w+", to)} for parts, to in rows for part in re.findall("`(.+?)`", parts)}
    for path in set((ROOT / "raggedshard").rglob("*.py")) - {ROOT / "raggedshard" / "__init__.py"}:
        source = path.read_text(encoding="utf-8")
        folder = path.relative_to(ROOT).parts[1]
        assert set(re.findall(r"(?:from|import) raggedshard\.(\w+)", source)) <= allowed[folder], path
        assert path.name == "compat.py" or not re.search(r"jax\._src|jax\.interpreters", source), path
