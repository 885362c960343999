"""Execute notebooks top to bottom: `python .ci/run_notebooks.py [--save] [NOTEBOOK ...]`.

With --save, the outputs are written back, without the timings that would change every diff. Without it,
the experiments notebook trains for a few steps only. It asserts nothing about the model, and at its full
length it is by far the slowest.
"""

import argparse
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import nbformat
from forked_kernel import ForkedKernel
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from papermill.iorw import load_notebook_node
from papermill.parameterize import parameterize_notebook

NBS = Path(__file__).resolve().parents[1] / "nbs"
BRIEFLY = {"90_experiments.ipynb": {"max_steps": 5, "batch_size": 2, "validation_size": 4, "test_size": 4}}


def every_notebook() -> list[Path]:
    """Those at the top come first. They take longest, and the short ones then fill the gaps."""
    found = (path for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
    return sorted(found, key=lambda path: (len(path.parts), path))


def execute(path: Path, save: bool) -> bool:
    notebook = nbformat.read(path, as_version=4)
    if path.name in BRIEFLY and not save:
        notebook = parameterize_notebook(load_notebook_node(str(path)), BRIEFLY[path.name])
    client = NotebookClient(
        notebook,
        extra_arguments=["--IPKernelApp.log_level=ERROR"],
        record_timing=False,
        coalesce_streams=True,
        resources={"metadata": {"path": path.parent}},
    )
    checks_imports = any("sys.modules" in cell.source for cell in notebook.cells)
    if not checks_imports:
        client.kernel_manager_class = ForkedKernel
    start = time.perf_counter()
    try:
        client.execute()
    except CellExecutionError as error:
        print(f"{path.name} FAILED\n{error}", flush=True)
        return False
    if save:
        notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
        nbformat.write(notebook, path)
    print(f"{path.name} ran in {time.perf_counter() - start:.0f} s", flush=True)
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=every_notebook())
    parser.add_argument("--save", action="store_true")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["PYTHONWARNINGS"] = "ignore:IProgress not found"
    jobs = min(len(options.notebooks), os.cpu_count() or 1, 4)
    if jobs > 1:  # much of a notebook's work uses one core
        os.environ["OMP_NUM_THREADS"] = str((os.cpu_count() or 1) // jobs)
    with ProcessPoolExecutor(jobs) as pool:
        passed = list(pool.map(partial(execute, save=options.save), options.notebooks))
    sys.exit(not all(passed))
