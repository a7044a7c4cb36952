"""Answers a question with a small language model.

Needs the smollm wheel, tokenizers 0.x and huggingface_hub, and no torch.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import smollm
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
END = 2


def generate(
    step: Callable[..., np.ndarray],
    prompt: list[int],
    most: int,
    pick: Callable[[np.ndarray], Any] = np.argmax,
) -> Iterator[int]:
    """One token after another, each picked from the logits."""
    cache = np.zeros((30, 2, 3, len(prompt) + most, 64), np.float32)
    tokens = prompt
    for end in range(len(prompt), len(prompt) + most):
        # A slice is not copied, so the step writes into the cache and reads only its filled part.
        tokens = [pick(step(np.array(tokens), cache[:, :, :, :end])).item()]
        yield tokens[0]
        if tokens[0] == END:
            return


def download() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["model.safetensors", "tokenizer.json"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--4bit", dest="op", action="store_const", const="step_4bit")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--checkpoint", type=Path, help=f"a folder; by default {MODEL}")
    arguments = parser.parse_args()
    folder = arguments.checkpoint or download()
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    model = smollm.load(folder)
    step = getattr(model, arguments.op or "step")
    sample = functools.partial(
        model.sample, temperature=arguments.temperature, top_p=arguments.top_p
    )
    prompt = tokenizer.encode(TEMPLATE.format(arguments.question)).ids
    text, times = DecodeStream(skip_special_tokens=True), []
    for token in generate(
        step, prompt, arguments.tokens, sample if arguments.temperature else np.argmax
    ):
        times.append(time.perf_counter())
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
