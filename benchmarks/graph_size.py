"""Shows how build time grows with the number of operations in a function."""

import argparse
import importlib
import tempfile
from pathlib import Path

from build_time import processor_seconds

from aot import pipeline
from aot.commands.common import print_table
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.manifest.load import load_project

MANIFEST = """
[tool.aot]
module = "long"
cpu = ["avx2"]
cuda = "{cuda}"
ops.long = {{ function = "{module}:long", args = {{ x = "float32[M, N]" }} }}
"""
# Each has five operations.
LAYERS = {
    "pointwise": "x = torch.tanh(x * {weight}) + x.abs() / 4",
    "means": "x = torch.tanh(x * {weight}) + x.mean(-1, keepdim=True) / 4",
}


def seconds_to_build(folder: Path, layer: str, operations: int, cuda: str) -> float:
    module = f"long_{len(list(folder.glob('*.py')))}"
    lines = [layer.format(weight=1 + at / 1024) for at in range(operations // 5)]
    source = "\n    ".join(["import torch\ndef long(x):", *lines, "return x\n"])
    (folder / f"{module}.py").write_text(source)
    (folder / "pyproject.toml").write_text(MANIFEST.format(module=module, cuda=cuda))
    importlib.invalidate_caches()
    start = processor_seconds()
    options = Options(verify=False, jobs=2, cache=folder / "cache")
    with pipeline.build(load_project(folder), options, Progress()):
        return processor_seconds() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100, 1000])
    parser.add_argument("--cuda", default="none", help="GPU architectures")
    parser.add_argument("--layer", choices=LAYERS, help="default: each")
    arguments = parser.parse_args()
    counts, cuda = arguments.counts, arguments.cuda
    table = [["CPU seconds", *(f"{count} operations" for count in counts)]]
    with tempfile.TemporaryDirectory() as folder:
        seconds_to_build(Path(folder), LAYERS["pointwise"], 5, cuda)  # compiles the runtime
        for name in [arguments.layer] if arguments.layer else LAYERS:
            seconds = (
                seconds_to_build(Path(folder), LAYERS[name], count, cuda) for count in counts
            )
            table.append([name, *(f"{each:.1f}" for each in seconds)])
    print_table(table)


if __name__ == "__main__":
    main()
