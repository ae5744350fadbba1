"""Runs the code blocks of each page in order, in one namespace and one empty folder.

A block whose first line is a comment with a file name is written to that file instead.
"""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    namespace, text = {"__name__": "__main__"}, page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        language, code = block.groups()
        if name := re.match(r"# ([\w.-]+\.\w+)\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # for the page's line numbers
            exec(compile(padding + code, page, "exec"), namespace)
        elif language == "sh" and not code.startswith("make "):  # .ci/run itself runs make
            done = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        else:
            assert language in ("sh", "text", "json"), f"nothing checks this block:\n{code}"


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_reference_lists_each_public_name_and_each_has_help():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    listed = {}
    for module, names in re.findall(r"^\| `(stiefel[\w.]*)` \| (.*?) \|", text, re.MULTILINE):
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    for name, members in listed.items():
        module = importlib.import_module(name)
        public = {n for n in module.__all__ if not inspect.ismodule(getattr(module, n))}
        assert members <= public and public <= members | listed["stiefel"], name
        assert all(getattr(module, member).__doc__ for member in members), name


def test_the_manual_stays_short():
    words = {page.name: len(page.read_text(encoding="utf-8").split()) for page in PAGES}
    assert sum(words.values()) < 22_000 and words["benchmarks.md"] <= 2000
