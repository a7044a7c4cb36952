"""Small kernel projects, and the programs that build them."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
HEAD = """\
[build-system]
requires = []
build-backend = "aot.build_backend"

[project]
name = "{name}"
version = "1.0"

[tool.aot]
cpu = []
cuda = []
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def python(*words, cwd=None, path=(), status=0, **variables):
    variables["PYTHONPATH"] = os.pathsep.join(map(str, [*path, ROOT]))
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def aot(*words, **options):
    return python("-m", "aot", *words, **options)


def unpack(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder
