"""Every snippet and docstring example runs, and what the manual says of the source is true."""

import ast
import doctest
import operator
import re
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import raggedshard as rs
from tests.lower.padded import coverage
from tests.optional import require

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]}


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(name for name, text in PAGES.items() if "```python" in text))
def test_snippets_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL))
    for library in re.findall(r"^import (diffrax|numpyro)\b", code, re.MULTILINE):
        require(library)
    if "from flax import nnx" in code:
        require("flax.nnx")
    exec(compile(code, page, "exec"), {})


def test_a_numpyro_site_inside_a_mapped_function_fails_as_the_manual_warns():
    numpyro = require("numpyro")
    normal = numpyro.distributions.Normal
    observe = rs.map(lambda mean, y: numpyro.sample("y", normal(mean), obs=y).sum(), in_axes=(None, 0))

    def model():
        observe(numpyro.sample("mean", normal()), [np.ones(2), np.ones(3)])

    for _ in range(2):  # No trace is kept, from which the site would be missing.
        with pytest.raises(AssertionError, match="`y` duplicated"):
            numpyro.infer.util.log_density(model, (), {}, {"mean": jnp.float32(1)})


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
    assert f"::: raggedshard.{name}\n" in PAGES["api.md"]
    assert any(f"rs.{name}" in text for page, text in PAGES.items() if page != "api.md")


def test_the_table_of_rules_is_current():
    assert coverage.table() in PAGES["operations.md"]


def section(title):
    return PAGES["architecture.md"].partition(f"## {title}\n")[2].partition("\n## ")[0]


def test_the_glossary_is_short_and_each_noun_names_a_class():
    nouns = re.findall(r"^\| (\w+) \|", section("Glossary"), re.MULTILINE)[1:]
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "raggedshard").rglob("*.py"))
    assert 10 < len(nouns) <= 20
    assert [noun for noun in nouns if not re.search(rf"^class \w*{noun}s?\b", source, re.MULTILINE)] == []


def test_no_folder_reads_the_private_fields_of_a_batch_or_a_sharded_array():
    package = ROOT / "raggedshard"
    for path in package.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        for folder, fields in {"_batch": "frame|host|table", "_sharded": "own_split"}.items():
            assert path.is_relative_to(package / folder) or not re.search(rf"(?<!self)\._({fields})\b", source), path


def test_folders_import_only_what_the_manual_allows():
    rows = re.findall(r"^\| `([\w/]+)` \|.*\|(.*)\|$", section("Folders"), re.MULTILINE)
    allowed = {folder: (folder, *re.findall(r"`(.+?)`", imports)) for folder, imports in rows}
    order = list(allowed)
    assert all(order.index(other) <= order.index(folder) for folder in order for other in allowed[folder])
    package = ROOT / "raggedshard"
    for path in set(package.rglob("*.py")) - {package / "__init__.py", package / "_interop" / "__init__.py"}:
        (folder,) = [one for one in order if path.relative_to(package).as_posix().startswith(one)]
        source = path.read_text(encoding="utf-8")
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("raggedshard"):
                for alias in node.names:
                    imported = f"{node.module}.{alias.name}".removeprefix("raggedshard.").replace(".", "/")
                    assert imported.startswith(allowed[folder]), (path, imported)
        assert folder == "_jax" or not re.search(r"jax\._src|jax\.interpreters", source), path
