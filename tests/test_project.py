"""What the README and the docs say about the project as a whole."""

import ast
import csv
import os
import re
import runpy
import shlex
import signal
from pathlib import Path

import pytest
import torch
from runs import some_rows, train
from tiny import write_jsonl
from transformers.utils.logging import is_progress_bar_enabled

import snugfit

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Each may import only those before it.
LAYERS = (
    "console errors extras files signals text recipe runs syntax tasks data model sampling objectives step planning"
)
LAYERS += " evaluating exporting reporting training checking launching cli __main__"
FIELDS = ("name", "attr", "id")  # Where a node of Python's syntax tree has its name.
# The modules that use a library's private interface, each with the tests that fail when it changes.
WATCHED_BY = {
    "data/template_probe.py": "data/test_template_compiler.py",
    "exporting/library_internals.py": "exporting/test_library_internals.py",
    "model/library_internals.py": "model/test_library_internals.py",
    "model/weights/stored_weights.py": "exporting/test_library_internals.py",
    "planning/counting.py": "planning/test_library_internals.py",
    "planning/fake_tensors.py": "planning/test_library_internals.py",
    "tasks/inside/cheating.py": "tasks/test_false_passes.py",
    "tasks/inside/kernel_check.py": "tasks/test_kernels.py",
}


def layer_of(module):
    return module.split(".")[1]


def test_imports_point_one_way():
    order, wrong = LAYERS.split(), []
    for file in sorted(set(ROOT.glob("src/snugfit/**/*.py")) - {ROOT / "src/snugfit/__init__.py"}):
        own = layer_of(".".join(file.relative_to(ROOT / "src").with_suffix("").parts))
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("snugfit."):
                imported = [f"{node.module}.{alias.name}" for alias in node.names]
                wrong += [(own, name) for name in imported if order.index(layer_of(name)) > order.index(own)]
    assert wrong == []


def source_files():
    return {file.relative_to(ROOT / "src/snugfit").as_posix(): file for file in ROOT.glob("src/snugfit/**/*.py")}


def nodes_of(file):
    return ast.walk(ast.parse(file.read_text(encoding="utf-8")))


def test_private_interfaces_of_libraries_are_used_only_where_a_test_watches_them():
    def private_names(node):
        if isinstance(node, ast.ImportFrom):
            return [*node.module.split("."), *(alias.name for alias in node.names)]
        return [node.attr] if isinstance(node, ast.Attribute) else []

    def names_defined(node):
        is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
        return (is_stored or isinstance(node, ast.FunctionDef)) and next(
            filter(None, map(vars(node).get, FIELDS)), None
        )

    files = source_files()
    ours = {names_defined(node) for file in files.values() for node in nodes_of(file)} | {"_exit", "_replace"}
    users = {
        path
        for path, file in files.items()
        for node in nodes_of(file)
        for name in private_names(node)
        if re.match("_[a-z]", name) and name not in ours
    }
    assert "planning/counting.py" in users and users - WATCHED_BY.keys() == set()
    assert all((ROOT / "tests" / test).exists() for test in WATCHED_BY.values())


def test_the_recipe_page_is_what_the_types_say():
    page = runpy.run_path(str(ROOT / "docs" / "recipe_page.py"))["page"]()
    assert (ROOT / "docs" / "recipe.md").read_text(encoding="utf-8") == page, "run: python docs/recipe_page.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda recipe: recipe.stem)
def test_every_example_loads(recipe):
    assert snugfit.load_recipe(recipe).model


def test_the_readmes_job_runs(tiny_model, cli):
    readme = PAGES[0].read_text(encoding="utf-8")
    block = "".join(re.findall(r"```sh\n(snugfit (?:init|plan) recipe\.yaml.*?)```", readme, flags=re.DOTALL))
    write_jsonl("rows.jsonl", some_rows())
    write_jsonl("tasks.jsonl", [{"task_id": 1, "prompt": "Set x to 1.", "tests": "assert x == 1"}])
    for line in block.replace("Qwen/Qwen3.5-9B", str(tiny_model)).splitlines():
        done = cli(*shlex.split(line, comments=True)[1:])
        assert done.code == 0, (line, done.err)
    assert Path("merged/model.safetensors").exists() and "<svg" in Path("runs/recipe/report.html").read_text()


def test_a_job_leaves_the_process_as_it_found_it(tiny_model):
    def state():
        # oneDNN reads its two variables once in a process, so those have to stay.
        variables = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
        switches = torch.backends.cuda.cudnn_sdp_enabled(), torch.is_grad_enabled(), torch.get_num_threads()
        return variables, switches, is_progress_bar_enabled(), signal.getsignal(signal.SIGINT), csv.field_size_limit()

    before, generator = state(), torch.get_rng_state()
    train(tiny_model, "train.steps=1")
    assert torch.equal(torch.get_rng_state(), generator)
    snugfit.export("run", "merged", "merged")
    assert state() == before
