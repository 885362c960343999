"""List what programs can depend on: `python tests/surface.py > tests/released/surface_N.json`."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import nbformat
from transformers import TrainingArguments

import pprlib
from pprlib.__main__ import parser

TAUGHT = ["losses.edges", "losses.ppr", "losses.baselines", "training.methods", "data.sample"]


def arguments(thing):
    """The names that go by place, in order, and then those that go by name alone."""
    theirs = inspect.signature(TrainingArguments).parameters if "Config" in thing.__name__ else ()
    own = [p for p in inspect.signature(thing).parameters.values() if p.name not in theirs]
    by_place = [p.name for p in own if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {"by_place": by_place, "by_name": [p.name for p in own if p.kind is p.KEYWORD_ONLY]}


def surface():
    things = {name: getattr(pprlib, name) for name in pprlib.__all__}
    for module in (import_module(f"pprlib.{name}") for name in TAUGHT):
        own = {
            name: one
            for name, one in vars(module).items()
            if getattr(one, "__module__", "") == module.__name__
        }
        things |= {f"{module.__name__}.{name}": one for name, one in own.items() if name[0] != "_"}
    found = {name: arguments(thing) for name, thing in things.items()}
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        found[f"pprlib {name}"] = {"by_place": [], "by_name": sorted(command._option_string_actions)}
    for path in sorted(Path(pprlib.__file__).parents[1].glob("nbs/9*.ipynb")):
        for cell in nbformat.read(path, 4).cells:
            if "parameters" in cell.metadata.get("tags", []):
                found[path.name] = {"by_place": [], "by_name": re.findall(r"(?m)^\w+", cell.source)}
    return found


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in surface().items()) + "\n}")
