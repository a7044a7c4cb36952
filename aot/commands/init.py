"""Write a small project that builds as it is."""

import argparse
import importlib.metadata
import json
import keyword
import re
import shlex
import sys
import unicodedata
from pathlib import Path
from string import Template

import aot
from aot.errors import AuthorError

_TEMPLATES = {
    "pyproject.toml": "pyproject.toml.in",
    "ops.py": "ops.py.in",
    ".gitignore": "gitignore.in",
}
# A built module of one of these names would hide, or be hidden by, another.
_TAKEN = {"aot", "cffi", "numpy", "ops", "test", "torch", *sys.stdlib_module_names, *keyword.kwlist}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="also names the project")


def run(arguments: argparse.Namespace) -> int:
    folder: Path = arguments.folder
    for name in ("pyproject.toml", "ops.py"):
        if (folder / name).exists():
            raise AuthorError(f"{folder / name} exists already", "Choose a new folder.")
    module = _module_name(folder.resolve().name)
    values = {
        "module": module,
        "distribution": module.replace("_", "-"),
        "requirement": json.dumps(f"aotwheel @ {_installed_from()}"),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, template in _TEMPLATES.items():
        if not (folder / name).exists():
            text = (Path(__file__).parent / "template" / template).read_text()
            (folder / name).write_text(Template(text).substitute(values))
    print(f"Wrote {folder}. To build it and call it:\n")
    print(f"  cd {shlex.quote(str(folder))}\n  aot build\n  pip install wheels/{module}-*.whl")
    print(f"  python -c 'import {module}; help({module}.rms_norm)'")
    return 0


def _module_name(folder_name: str) -> str:
    plain = unicodedata.normalize("NFKD", folder_name).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[a-z0-9]+", plain.lower())) or "my"
    if name[0].isdigit():
        return f"kernels_{name}"
    return f"{name}_kernels" if name in _TAKEN or name == "my" else name


def _installed_from() -> str:
    """A URL, since the names on PyPI are not ours."""
    checkout = Path(aot.__file__).parents[1]
    if (checkout / "build_backend").is_dir():
        return checkout.as_uri()
    text = importlib.metadata.distribution("aotwheel").read_text("direct_url.json")
    if text is None:
        way_out = "Install it again by its path or its git URL, which pip then remembers."
        raise AuthorError("cannot tell where aotwheel was installed from", way_out)
    source = json.loads(text)
    url: str = source["url"]
    if version_control := source.get("vcs_info"):
        url = url.replace("file:///", "file://localhost/")  # older pips insist on a host
        url = f"{version_control['vcs']}+{url}@{version_control['commit_id']}"
    return f"{url}#subdirectory={source['subdirectory']}" if "subdirectory" in source else url
