"""Runs PyTorch's OpInfo samples through aotwheel, and compares each with eager."""

import argparse
import faulthandler
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tests.conformance import judge, page, samples


def parse_options():
    def words(text):
        return text.split(",")

    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument(
        "--tier", default=judge.best_tier(), help="a CPU tier, or `interpreter` for no compile"
    )
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--count", type=int, help="only a seeded choice of this many samples")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=words, help="ops, comma-separated")
    parser.add_argument(
        "--every", type=int, default=1, help="only every so many of each op's samples"
    )
    parser.add_argument("--dtypes", type=words, default=samples.DTYPES)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--batch", type=int, default=100, help="samples in one package")
    parser.add_argument("--resize", action="store_true", help="interpreter: at other sizes too")
    parser.add_argument("--backward", action="store_true", help="interpreter: compare gradients")
    parser.add_argument("--page", type=Path, help="write the table of ops into this page")
    return parser.parse_args()


def chosen_samples(options):
    if options.count:
        yield from samples.seeded(options.count, options.seed, options.dtypes)
        return
    for name in options.only or samples.infos():
        dtypes = [dtype for dtype in samples.dtypes_of(name) if dtype in options.dtypes]
        yield from [x for dtype in dtypes for x in samples.samples_of(name, dtype)][
            :: options.every
        ]


def run_batch(options, number, jobs=0):
    batch = [sample for sample in options.batches[number] if sample.runs_eagerly()]
    if options.tier == "interpreter":
        return judge.on_interpreter(batch, options.resize, options.backward)
    return judge.in_package(batch, options.tier, options.device, jobs)


def run_batches(options):
    numbers = range(len(options.batches))
    if options.device == "cuda" or options.jobs == 1:  # a forked process cannot use CUDA
        yield from (run_batch(options, number, options.jobs) for number in numbers)
        return
    # Forked, since samples do not pickle.
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(options.jobs, context, _remember, (options,)) as pool:
        yield from pool.map(_run_remembered, numbers)


def main():
    options = parse_options()
    faulthandler.enable()
    torch.set_num_threads(1)
    chosen = list(chosen_samples(options))
    size = min(options.batch, -(-len(chosen) // options.jobs))
    options.batches = [chosen[at : at + size] for at in range(0, len(chosen), size)]
    verdicts = []
    for batch in run_batches(options):
        verdicts += batch
        for verdict in batch:
            if verdict.status != judge.RIGHT:
                print(f"{verdict.sample}: {verdict.status}: {verdict.detail}", flush=True)
        print(f"{len(verdicts)} of {len(chosen)}", file=sys.stderr, flush=True)
    counts = Counter(verdict.status for verdict in verdicts)
    print(f"{len(verdicts)} samples:", ", ".join(f"{n} {status}" for status, n in counts.items()))
    if options.page:
        page.update(options.page, verdicts, options.tier, options.every)
    return counts[judge.WRONG] > 0


_worker = {}


def _remember(options):
    _worker["options"] = options


def _run_remembered(number):
    return run_batch(_worker["options"], number)


if __name__ == "__main__":
    sys.exit(main())
