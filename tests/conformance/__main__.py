"""Runs PyTorch's OpInfo samples through aotwheel, and compares each with eager."""

import argparse
import faulthandler
import functools
import json
import sys
from collections import Counter
from dataclasses import astuple
from pathlib import Path

import torch

from aot.cuda.toolchain.workers import in_workers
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
    parser.add_argument(
        "--log", type=Path, help="keep verdicts here, and skip the samples that it has as right"
    )
    parser.add_argument("--page", type=Path, help="write the table of ops into this page")
    return parser.parse_args()


def chosen_samples(options):
    if options.count:
        yield from samples.seeded(options.count, options.seed, options.dtypes, options.only)
        return
    for name in options.only or samples.infos():
        dtypes = [dtype for dtype in samples.dtypes_of(name) if dtype in options.dtypes]
        yield from [x for dtype in dtypes for x in samples.samples_of(name, dtype)][
            :: options.every
        ]


def judged(samples, options, jobs):
    runnable = [sample for sample in samples if sample.runs_eagerly()]
    if options.tier == "interpreter":
        return judge.on_interpreter(runnable, options.resize, options.backward)
    return judge.in_package(runnable, options.tier, options.device, jobs)


def judged_batches(batches, options):
    """The verdicts of each batch, as they come."""
    if options.device == "cuda" or options.jobs == 1:  # a forked process cannot use CUDA
        yield from (judged(batch, options, options.jobs) for batch in batches)
        return
    tasks = [functools.partial(judged, batch, options, 0) for batch in batches]
    yield from (verdicts for _, verdicts in in_workers(tasks, options.jobs))


def earlier_verdicts(log):
    lines = log.read_text().splitlines() if log and log.exists() else []
    return {x.sample: x for x in (judge.Verdict(*json.loads(line)) for line in lines)}


def main():
    options = parse_options()
    faulthandler.enable()
    torch.set_num_threads(1)
    chosen, earlier = list(chosen_samples(options)), earlier_verdicts(options.log)
    passed = {name: x for name, x in earlier.items() if x.status == judge.RIGHT}
    verdicts = [passed[str(sample)] for sample in chosen if str(sample) in passed]
    left = [sample for sample in chosen if str(sample) not in passed]
    workers = 1 if options.device == "cuda" else options.jobs
    size = max(min(options.batch, -(-len(left) // workers)), 1)
    for batch in judged_batches(
        [left[at : at + size] for at in range(0, len(left), size)], options
    ):
        verdicts += batch
        if options.log:
            with options.log.open("a") as log:
                log.writelines(json.dumps(astuple(verdict)) + "\n" for verdict in batch)
        for verdict in batch:
            if verdict.status != judge.RIGHT:
                print(f"{verdict.sample}: {verdict.status}: {verdict.detail}", flush=True)
        print(f"{len(verdicts)} of {len(chosen)}", file=sys.stderr, flush=True)
    counts = Counter(verdict.status for verdict in verdicts)
    print(f"{len(verdicts)} samples:", ", ".join(f"{n} {status}" for status, n in counts.items()))
    if options.page:
        choice = f" --every {options.every}" * (options.every > 1)
        if options.count:
            choice = f" --count {options.count} --seed {options.seed}"
        page.update(options.page, verdicts, options.tier, choice)
    return counts[judge.WRONG] > 0


if __name__ == "__main__":
    sys.exit(main())
