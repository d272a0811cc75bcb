import os

import pytest
from click.testing import CliRunner

from hpu_runner.cli.main import main


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    """An empty working folder, and no profiling variable set."""
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("HPU_PROFILE", "HPU_PERF", "HABANA_PROFILE", "PROFILE_")):
            monkeypatch.delenv(name)


@pytest.fixture
def cli():
    def run(*words):
        return CliRunner().invoke(main, ["profile", *map(str, words)], catch_exceptions=False)

    return run
