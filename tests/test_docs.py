"""The manual: its Python runs, its commands parse, and its flags, variables and links exist."""

import re
import shlex
from pathlib import Path

import click
import pytest

from hpu_runner.cli.main import main
from hpu_runner.models import blocks
from hpu_runner.models.architectures import qwen3
from tests.support.adapters import ADAPTERS, write_adapter

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def code(page, language):
    return [text for kind, text in FENCED.findall(page.read_text()) if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text())


def source_of(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))


def commands(group=main):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield from commands(command) if isinstance(command, click.Group) else [command]


@pytest.mark.parametrize("page", [p for p in PAGES if code(p, "python")], ids=lambda p: p.name)
def test_the_python_runs(page, checkpoint, tmp_path, monkeypatch):
    """A page's examples run in order. A new model's belong among the architectures."""
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "adapters"):
        Path(folder).mkdir()
    Path("models/base").symlink_to(checkpoint("llama"))
    write_adapter(next(iter(ADAPTERS)), checkpoint("llama"), Path("adapters/sql"))
    names = vars(blocks) | vars(qwen3) if page.name == "adding-a-model.md" else {}
    for example in code(page, "python"):
        exec(example, names)
    if "engine" in names:
        names["engine"].close()


@each_page
def test_the_commands_parse(page):
    script = "".join(code(page, "sh")).replace("\\\n", "")
    for line in re.findall(r"""(?:^|[ /"])hpu-runner ([a-z].*?)"?$""", script, re.M):
        line += '"' * (line.count('"') % 2)
        command, words = main, shlex.split(line, comments=True)
        if words[0].startswith("-"):
            continue
        while isinstance(command, click.Group):
            command = command.get_command(None, words.pop(0))
        command.make_parser(click.Context(command)).parse_args(words)
        for word in words:
            assert not word.startswith(("configs/", "examples/")) or (ROOT / word).exists()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.stem not in ("vllm", "fastdeploy")], ids=lambda p: p.name
)
def test_the_flags_exist(page):
    """Those of the benchmarks, or of other programs that our code knows, will do too."""
    ours = {f for c in commands() for p in c.params for f in (*p.opts, *p.secondary_opts)}
    others = source_of(
        "benchmarks/**/*.py", "tests/vllm/*.py", "tests/*/*harness*.py", "tests/harness/*.py"
    )
    others += source_of("hpu_runner/integrations/vllm/*.py")
    others += ' "--weight-format"'  # of OpenVINO's exporter
    named = set(re.findall(r"`(--[a-z][\w-]*)", prose(page)))
    assert [flag for flag in named - ours if f'"{flag}' not in others] == []


def test_the_variables_exist():
    source = source_of("hpu_runner/**/*.py", "tests/**/*.py", "benchmarks/**/*.py")
    named = {name for page in PAGES for name in re.findall(r"\bHPU_[A-Z_]+", page.read_text())}
    assert [name for name in named if name not in source] == []


@each_page
def test_the_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|src=")(?!https://)([^)"]+)', prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, link


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in prose(PAGES[0])] == []


def test_nothing_installs_this_package_by_its_name():
    text = source_of("README.md", "docs/*.md", "hpu_runner/**/*.py", "scripts/*.py")
    assert re.findall(r"""pip install [^\n`]*(?<![/\w-])hpu[-_]runner\b.*""", text) == []
