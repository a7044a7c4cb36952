#!/usr/bin/env python3
"""Build whole models with aotwheel, check them, and time them beside their peers.

    python measure.py FOLDER... [--device cuda] [--peers eager,inductor,onnxruntime] [--json FILE]

The models are transformers' own classes, unchanged, with random weights: float32 on a CPU and
bfloat16 on a GPU. Inductor freezes the weights and compiles for the exact shape. On a GPU the peers
replay a CUDA graph, while ours is a plain call; every time includes the wait for the result.
ONNX Runtime runs on the CPU, for functions that write no argument.
'read' sums as many bytes as the weights have: the floor of a step that uses each weight once.
"""

import argparse
import ctypes
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch


def build(project, device, scratch):
    """A copy is built, since a GPU's arrays have another dtype."""
    for file in project.glob("*.*"):
        text = file.read_text()
        (scratch / file.name).write_text(
            text.replace('"float32[30', '"bfloat16[30') if device == "cuda" else text
        )
    tier = "avx512" if torch.backends.cpu.get_cpu_capability() == "AVX512" else "avx2"
    targets = ["--cpu", tier, "--cuda", "none"] if device == "cpu" else ["--cpu", "baseline"]
    command = [
        sys.executable,
        "-m",
        "aot",
        "build",
        scratch,
        *targets,
        "--format",
        "package",
        "-o",
        scratch / "site",
    ]
    start = time.time()
    subprocess.run(
        command,
        check=True,
        stdout=sys.stderr,
        env=os.environ | {"AOT_CACHE_DIR": str(scratch / "cache")},
    )
    size = sum(file.stat().st_size for file in (scratch / "site").rglob("*"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    return {"build_s": time.time() - start, "build_mb": peak / 1e3, "package_mb": size / 1e6}


def inductor(module, function, inputs):
    torch._inductor.config.freezing = True
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    return lambda: compiled(*inputs)


def onnxruntime(module, function, inputs):
    import onnxruntime

    class Whole(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module.model

        def forward(self, *inputs):
            return function(*inputs)

    exported = torch.onnx.export(Whole().eval(), tuple(inputs), dynamo=True, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)
    feed = {
        declared.name: x.numpy() for declared, x in zip(session.get_inputs(), inputs, strict=True)
    }
    return lambda: session.run(None, feed)


def as_graph(call):
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def milliseconds(calls, wait):
    samples = {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            time.sleep(0.1)  # lets the last contender's workers stop spinning
            call(), wait()
            deadline = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < deadline:
                call(), wait()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(taken) * 1e3 for name, taken in samples.items()}


@torch.no_grad()
def measure(project, options):
    on_gpu = options.device == "cuda"
    os.environ["MODEL_DTYPE"] = "bfloat16" if on_gpu else "float32"
    with tempfile.TemporaryDirectory() as scratch:
        built = {} if options.peers_only else build(project, options.device, Path(scratch))
        sys.path[:0] = str(project), f"{scratch}/site"
        module = importlib.import_module("model")
        module.model.to(options.device)
        size = sum(x.nbytes for x in module.model.parameters())
        weights = torch.ones(size // 4, device=options.device)
        for case, (function, inputs) in module.CASES.items():
            inputs = [x.to(options.device) for x in inputs]
            row = {"case": f"{project.name} {case}", "weights_mb": size / 1e6} | built
            ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
            want = function(*theirs)
            writes = not all(map(torch.equal, inputs, theirs))
            calls = {"read": weights.sum, "eager": partial(function, *inputs)}
            if "inductor" in options.peers:
                calls["inductor"] = inductor(module, function, inputs)
            if "onnxruntime" in options.peers and not on_gpu and not writes:
                calls["onnxruntime"] = onnxruntime(module, function, inputs)
            if on_gpu:
                calls = {name: as_graph(call) for name, call in calls.items()}
            if built:
                op = getattr(importlib.import_module(project.name), function.__name__)
                pairs = zip((op(*ours), *ours), (want, *theirs), strict=True)
                errors = [(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]
                row["right"] = all(error <= (0.05 if on_gpu else 1e-4) for error in errors)
                calls["ours"] = partial(op, *inputs)
            yield row | milliseconds(calls, torch.cuda.synchronize if on_gpu else lambda: None)


def speed_up(row):
    return (
        min(row[name] for name in ("eager", "inductor", "onnxruntime") if name in row) / row["ours"]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("projects", nargs="+", type=Path)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peers", default="eager,inductor,onnxruntime")
    parser.add_argument("--peers-only", action="store_true")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    ctypes.CDLL(None).mallopt(-4, 0)  # keep freed memory, or page faults are what is timed
    ctypes.CDLL(None).mallopt(-1, 2**31 - 1)

    rows, failed = [], []
    for project in options.projects:
        with tempfile.NamedTemporaryFile("w+") as saved:
            if not os.fork():  # each project has a module called `model`
                try:
                    for row in measure(project.resolve(), options):
                        print(
                            *(
                                f"{key} {value:.4g}" if type(value) is float else f"{key} {value}"
                                for key, value in row.items()
                            ),
                            sep=", ",
                            flush=True,
                        )
                        print(json.dumps(row), file=saved, flush=True)
                except Exception as error:
                    print(project.name, "failed:", repr(error)[:300], flush=True)
                    os._exit(1)
                os._exit(0)
            if os.wait()[1]:
                failed.append(project.name)
            saved.seek(0)
            rows += map(json.loads, saved)
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    gains = [speed_up(row) for row in rows if "ours" in row] or [float("nan")]
    wrong = sum(not row.get("right", True) for row in rows)
    print(
        f"{len(rows)} cases; speed-up on best peer: geomean {statistics.geometric_mean(gains):.2f},"
        f" worst {min(gains):.2f}; wrong: {wrong}; failed: {failed}"
    )
    return bool(wrong or failed)


if __name__ == "__main__":
    sys.exit(main())
