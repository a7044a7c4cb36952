"""Runs the manual's examples.

A block whose first line is a comment with a file's name writes that file, or with "Append to" adds
to it. Other Python and shell blocks are run.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from aot.manifest.load import load_project

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "kernels/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["tutorial.md", "extending.md", "numpy.md", "loops.md"])
def test_examples_run(page, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(tmp_path / "site")]),
        "PIP_TARGET": str(tmp_path / "site"),
        "PIP_NO_DEPS": "1",
        "PYTHON": sys.executable,
    }
    if page == "extending.md":
        environment["CXX"] = "g++"  # zig would first spend a minute on its C++ library
    tools = 'aot() { "$PYTHON" -m aot "$@"; }; pip() { "$PYTHON" -m pip "$@"; }'
    folder, ran = tmp_path, 0
    for language, text in blocks(ROOT / "docs" / page):
        if named := re.match(r"(?:#|//) (Append to )?(\w+\.\w+)\n", text):
            with (folder / named[2]).open("a" if named[1] else "x") as file:
                file.write(f"{text}\n")
            continue
        script = f"{tools}\n{text}\npwd"
        command = ["bash", "-ec", script] if language == "sh" else [sys.executable, "-c", text]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, text + done.stderr
        folder = Path(done.stdout.splitlines()[-1]) if language == "sh" else folder
        ran += 1
    assert ran >= 3


def test_the_architecture_page_shows_what_the_compiler_prints(tmp_path):
    listings = []
    for language, text in blocks(ROOT / "docs/architecture.md"):
        if language == "text":
            listings += [line.strip() for line in text.splitlines() if line.strip() != "..."]
        else:
            (tmp_path / text.split()[1]).write_text(text)
    printed = set()
    for target in ("baseline", "cuda"):
        words = ["explain", tmp_path, "squared_distance", "--trace", "--loops", "--target", target]
        output = subprocess.check_output([sys.executable, "-m", "aot", *words], cwd=ROOT, text=True)
        printed.update(map(str.strip, output.splitlines()))
    assert listings and [line for line in listings if line not in printed] == []


def test_the_manifest_page_starts_with_a_valid_one(tmp_path):
    (tmp_path / "pyproject.toml").write_text(blocks(ROOT / "docs/manifest.md")[0][1])
    assert list(load_project(tmp_path).ops) == ["rms_norm"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
