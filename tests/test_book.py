"""The notebooks as a book: its size, its links, and the direction of its imports."""

import ast
import re
from graphlib import TopologicalSorter
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

ROOT = Path(__file__).resolve().parents[1]
NOTEBOOKS = {
    path: nbformat.read(path, 4).cells
    for path in sorted(ROOT.glob("nbs/**/*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
}
TOP = [path for path in NOTEBOOKS if path.parent.name == "nbs"]
PAGES = [*ROOT.glob("*.md"), ROOT / "nbs/README.md", *ROOT.glob("figures/*.md")]
LAYERS = ["core", "tree", "metrics", "losses", "generation", "data", "training", "mbrpg", "runs", "report"]


def prose(path):
    if path in NOTEBOOKS:
        return "\n".join(cell.source for cell in NOTEBOOKS[path] if cell.cell_type == "markdown")
    return path.read_text(encoding="utf-8")


def links(path):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(path))


def test_every_link_leads_to_a_file_and_a_heading():
    for path in [*NOTEBOOKS, *PAGES]:
        for file, heading in links(path):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), f"{path.name} links to {file}"
            if heading:
                titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]
                assert heading in anchors, f"{path.name} links to {file}#{heading}"


def test_the_contents_list_every_notebook():
    listed = {(ROOT / "nbs" / file).resolve() for file, _ in links(ROOT / "nbs/README.md")}
    assert set(NOTEBOOKS) <= listed and len(TOP) <= 24


@pytest.mark.parametrize("book", [TOP, [path for path in NOTEBOOKS if path.parent.name == "fast"]])
def test_each_notebook_leads_to_the_next(book):
    for path, following in pairwise(book):
        assert re.findall(r"Next: \[.*?\]\((.*?)\)", prose(path)) == [following.name]


def test_exported_cells_are_short():
    cells = [cell.source for own in NOTEBOOKS.values() for cell in own if cell.source.startswith("#| export")]
    lengths = [len(source.splitlines()) for source in cells]
    assert max(lengths) <= 80 and sum(length > 40 for length in lengths) < 0.07 * len(lengths)


def imports(source):
    return {node.module for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)}


def test_modules_import_one_way():
    graph = {}
    for cells in NOTEBOOKS.values():
        if name := re.search(r"default_exp (\w+\.\w+)", "\n".join(cell.source for cell in cells)):
            used = {
                one for cell in cells if cell.source.startswith("#| export") for one in imports(cell.source)
            }
            graph[name[1]] = {one.removeprefix("pprlib.") for one in used if one.startswith("pprlib.")}
    for module, used in graph.items():
        layer = LAYERS.index(module.partition(".")[0])
        assert all(LAYERS.index(one.partition(".")[0]) <= layer for one in used), module
    assert len(list(TopologicalSorter(graph).static_order())) > 50  # it raises on a cycle


def test_recipes_use_public_names_only():
    for path in (path for path in TOP if path.name.startswith("6")):
        code = "\n".join(cell.source for cell in NOTEBOOKS[path] if cell.cell_type == "code")
        assert {one for one in imports(code) if "pprlib" in one} <= {"pprlib", "pprlib.data.sample"}
        assert not re.search(r"\._[a-z]", code), path.name
