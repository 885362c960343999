"""Rebuild `pprlib/` from the notebooks: `python .ci/export.py`.

Beyond `nbdev-export`, this deletes the modules of notebooks that are gone, and writes the parameters
cell of the experiments notebook from the settings' declarations.
"""

import subprocess
import sys
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]


def export() -> None:
    for module in (ROOT / "pprlib").rglob("*.py"):
        module.unlink()
    subprocess.run(["nbdev-export"], cwd=ROOT, check=True)


def write_parameters() -> None:
    sys.path.insert(0, str(ROOT))
    from pprlib.runs.settings import parameters_cell  # only now, so that it is the fresh export

    notebook = nbformat.read(path := ROOT / "nbs/90_experiments.ipynb", as_version=4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", []))
    if cell.source != parameters_cell():
        cell.source = parameters_cell()
        nbformat.write(notebook, path)


if __name__ == "__main__":
    export()
    write_parameters()
