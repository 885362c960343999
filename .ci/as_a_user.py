"""Use an installed pprlib from an empty folder: `python as_a_user.py README.md`.

Runs the command line, then the README's Python examples as they stand, but for fewer steps.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pprlib
from pprlib.data.sample import sample_examples

readme = Path(sys.argv[1]).resolve()
assert readme.parent not in Path(pprlib.__file__).parents, "pprlib was imported from the checkout"
assert find_spec("pprlib.report") is None, "the wheel holds the report code"

small = "--max-steps 2 --batch-size 2 --test-size 2 --validation-size 2 --beam-sizes 1"
subprocess.run(f"pprlib train --method ppr --output-dir runs/first {small}".split(), check=True)
rewritten = subprocess.check_output(["pprlib", "generate", "runs/first"], input=b"Why is the sky blue?\n")
assert len(rewritten.splitlines()) == 1

sample_examples()["train"].to_csv("mine.csv")
for example in re.findall(r"```python\n(.*?)```", readme.read_text(encoding="utf-8"), re.DOTALL):
    exec(re.sub(r"max_steps=\d+", "max_steps=1", example), {})
