"""Times the two example models: how soon search answers, and chat beside llama.cpp.

    aot build examples/search --format package -o build/site
    aot build examples/chat --format package -o build/site
    python benchmarks/shipped_models.py build/site --llama-cpp DIR

DIR holds llama-bench and llama-quantize, as conda-forge's llama.cpp installs them, and the script
needs the `gguf` package. Both sides get the same random weights and number of threads.
"""

import argparse
import importlib
import json
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors.numpy import save_file

from aot.commands.common import print_table

EXAMPLES = Path(__file__).parents[1] / "examples"
TOKENS = 128
REPEATS = 3
START_UP = """
import sys, time
import numpy as np
sys.path.insert(0, sys.argv[1])
tokens = np.ones((1, 16), np.int64)
times = [time.perf_counter()]
import minilm
times.append(time.perf_counter())
encoder = minilm.load(sys.argv[2])
times.append(time.perf_counter())
encoder.embed(tokens, tokens)
times.append(time.perf_counter())
print(*np.diff(times), times[-1] - times[0])
"""


def arrays_of(module: Any) -> dict[str, np.ndarray]:
    return {name: weight.numpy() for name, weight in module.state_dict().items()}


def start_up(site: Path, scratch: Path) -> list[str]:
    """Medians over fresh processes that have imported NumPy, with the file in the page cache."""
    encoder = runpy.run_path(str(EXAMPLES / "search" / "model.py"))["encoder"]
    save_file(arrays_of(encoder), file := scratch / "minilm.safetensors")
    command = [sys.executable, "-c", START_UP, site, file]
    runs = [map(float, subprocess.check_output(command).split()) for _ in range(9)]
    return [f"{statistics.median(times) * 1e3:.0f}" for times in zip(*runs, strict=True)]


def write_gguf(file: Path, config: Any, weights: Mapping[str, np.ndarray]) -> None:
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, array in weights.items():
        if name != "lm_head.weight":  # which is tied
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def theirs(programs: Path, file: Path, threads: int) -> list[float]:
    settings = {"-m": file, "-p": TOKENS, "-n": TOKENS, "-t": threads, "-r": REPEATS, "-o": "json"}
    command = [programs / "llama-bench", *(str(x) for pair in settings.items() for x in pair)]
    tests = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
    return [statistics.median(test["samples_ts"]) for test in tests]


def ours(step: Callable[..., np.ndarray]) -> Iterator[float]:
    """As llama-bench does: a whole prompt, and then token by token, each from an empty cache."""
    cache, tokens = np.zeros((30, 2, 3, TOKENS, 64), np.float32), np.arange(TOKENS)

    def one_by_one() -> None:
        for at in range(TOKENS):
            step(tokens[at : at + 1], cache[:, :, :, : at + 1])

    step(tokens, cache)
    for work in (lambda: step(tokens, cache), one_by_one):
        rates = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            work()
            rates.append(TOKENS / (time.perf_counter() - start))
        yield statistics.median(rates)


def tokens_a_second(programs: Path, scratch: Path) -> Iterator[list[str]]:
    smollm = importlib.import_module("smollm")
    decoder = runpy.run_path(str(EXAMPLES / "chat" / "model.py"))["decoder"]
    exact, rounded = scratch / "f32.gguf", scratch / "q4_0.gguf"
    write_gguf(exact, decoder.config, arrays_of(decoder))
    quantize = [programs / "llama-quantize", exact, rounded, "Q4_0"]
    subprocess.run(quantize, check=True, capture_output=True)
    model, threads = smollm.load(arrays_of(decoder)), smollm.runtime.info()["threads"]
    for title, op, file in (("float32", "step", exact), ("4 bits", "step_4bit", rounded)):
        if hasattr(model, op):
            pairs = zip(ours(getattr(model, op)), theirs(programs, file, threads), strict=True)
            yield [title, *(f"{rate:.0f}" for pair in pairs for rate in pair)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("site", type=Path, help="the folder that holds the built packages")
    parser.add_argument("--llama-cpp", metavar="DIR", type=Path)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.site))
    with tempfile.TemporaryDirectory() as scratch:
        if (arguments.site / "minilm").exists():
            titles = ["milliseconds", "import", "load", "first call", "all"]
            print_table([titles, ["MiniLM", *start_up(arguments.site, Path(scratch))]])
        if arguments.llama_cpp:
            titles = ["tokens a second", "prompt", "llama.cpp's", "generation", "llama.cpp's"]
            print_table([titles, *tokens_a_second(arguments.llama_cpp, Path(scratch))])


if __name__ == "__main__":
    main()
