import html
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hpu_runner.profiling.reports import charts
from tests.support.profiles import fastdeploy_step, record, write_records

SAMPLE = Path(__file__).parent / "samples" / "v1.log.jsonl"
NASTY = "<img src=x onerror=alert(1)> $\\x$ 日志"
# The page allows no script of its own, so a frame around it does the looking.
PROBE = """<!doctype html>
<iframe src="page.html" width="1200"></iframe><iframe src="page.html" width="400"></iframe>
<script>onload = () => { document.body.textContent = JSON.stringify([0, 1].map(index => {
  const page = frames[index].document, root = page.documentElement;
  return {
    drawn: [...page.images].map(image => image.naturalWidth > 0 && image.width > 300),
    headings: [...page.querySelectorAll("h2")].map(heading => heading.textContent),
    text: page.body.innerText,
    overflow: root.scrollWidth - root.clientWidth,
  };
})); };</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(cli, tmp_path):
    Path(NASTY).write_bytes(SAMPLE.read_bytes())
    report = json.loads(cli("report", NASTY, "--html", "page.html", "--json").stdout)
    Path("probe.html").write_text(PROBE)
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--allow-file-access-from-files",
        f"--user-data-dir={tmp_path / 'browser'}",
    ]
    command = ["chromium", *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    for seen in json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.S)[1])):
        assert seen["drawn"] == [True] * 5
        assert seen["overflow"] == 0
        assert {"Step timeline", "Padding by bucket", "First-time shapes"} < set(seen["headings"])
        assert NASTY in seen["text"]
        assert seen["headings"][:2] == ["Findings", "The run"]
        assert report["findings"][-1].replace("`", "") in seen["text"]


def test_a_logs_words_stay_text_and_the_page_needs_nothing_else(cli):
    name = f"{NASTY[:-3]}\x1b[2J"
    write_records(
        Path("a"), [record(ops=[[name, 0, 5, 1, 1]], device={name: {name: 1}}, model=name)]
    )
    result = cli("report", "a", "--html", "page.html")
    assert "\\x1b[2J" in result.stdout and "\x1b" not in result.stdout
    page = Path("page.html").read_text()
    assert "&lt;img src=x" in page and "<img src=x" not in page and "<script" not in page
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}


def test_a_page_from_fastdeploys_log(cli):
    Path("fd.log").write_text("".join(fastdeploy_step(prompt=128) + fastdeploy_step()))
    assert cli("report", "fd.log", "--html", "page.html").exit_code == 0
    assert "A text log gives only the padded sizes" in Path("page.html").read_text()


def test_a_long_timeline_keeps_its_one_slow_step():
    ms = np.ones(100_000)
    ms[54_321] = 50
    shown = charts._thinned(np.ones(len(ms), bool), ms)
    assert len(shown) <= 1200 and 54_321 in shown


def test_without_matplotlib(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = cli("report", SAMPLE, "--html", "page.html")
    assert result.exit_code == 2
    assert "pip install matplotlib" in result.stderr
    assert cli("report", SAMPLE).exit_code == 0
