"""Hand the requirements in settings.ini to setuptools. Everything else is in pyproject.toml."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")

setup(
    install_requires=settings["requirements"]["install"].split(),
    extras_require={name: listed.split() for name, listed in settings["extras"].items()},
)
