import json

import pytest
from click.testing import CliRunner

from hpu_runner.cli.main import main


@pytest.fixture
def cli():
    """Runs a command in this process. A traceback fails the test."""

    def invoke(*arguments, stdin=None):
        return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)

    return invoke


@pytest.fixture
def run(cli, checkpoint):
    """`run("generate", ...)` on a tiny model, with `--json`; `.rows` are the output's lines."""

    def invoke(command, *arguments, model="llama", stdin=None):
        common = ["--model", checkpoint(model), "--backend", "cpu", "--threads", 1, "--json"]
        result = cli(command, *common, *arguments, stdin=stdin)
        result.rows = [json.loads(line) for line in result.stdout.splitlines()]
        return result

    return invoke
