"""Calibrate a tiny model, through the command."""

import json

from click.testing import CliRunner

from hpu_runner.cli.main import main
from tests.support.driving import prompt_of


def calibrate(model, save, *flags, lines=None):
    lines = lines or [{"prompt_token_ids": prompt_of(n, seed=n)} for n in (30, 11)]
    arguments = ["calibrate", "--model", model, "--save", save, "--input", "-"]
    arguments += ["--backend", "reference", "--max-tokens", 3, "--max-model-len", 64, *flags]
    stdin = "".join(json.dumps(line) + "\n" for line in lines)
    return CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)


def edited(path, save, edit):
    """A copy of a calibration, after `edit(content)`."""
    content = json.loads(path.read_text())
    edit(content)
    save.write_text(json.dumps(content))
    return save
