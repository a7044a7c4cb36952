"""Swaps a Llama-style model's norms, activations and rotary embedding for aot_kernels' own.

Needs transformers and the aot_kernels wheel. Prints tokens a second before and after.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import aot_kernels
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama as llama

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in a few sentences why the sky is blue."


def norm(self: Any, x: Tensor) -> Tensor:
    return aot_kernels.rms_norm(x, self.weight, self.variance_epsilon)


def feed_forward(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(aot_kernels.swiglu(self.gate_proj(x), self.up_proj(x)))


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(aot_kernels.rotary_embedding(x, cos, sin) for x in (query, key))


@contextmanager
def built_kernels() -> Iterator[None]:
    with ExitStack() as swaps:
        swaps.enter_context(patch.object(llama.LlamaRMSNorm, "forward", norm))
        swaps.enter_context(patch.object(llama.LlamaMLP, "forward", feed_forward))
        swaps.enter_context(patch.object(llama, "apply_rotary_pos_emb", rotate))
        yield


def generate(model: Any, prompt: Any, count: int) -> tuple[list[int], float]:
    """The greedy tokens, and how many came a second."""
    start = time.perf_counter()
    tokens = model.generate(**prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)
    return tokens[0, -count:].tolist(), count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    chat = [{"role": "user", "content": PROMPT}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    generate(model, prompt, 2)
    before, after = [], []
    for _ in range(arguments.rounds):
        before.append(generate(model, prompt, arguments.tokens))
        with built_kernels():
            after.append(generate(model, prompt, arguments.tokens))

    print(tokenizer.decode(after[0][0]))
    if any(tokens != before[0][0] for tokens, _ in after):
        raise SystemExit("the tokens differ")
    print(f"the same {arguments.tokens} tokens")
    for name, runs in (("before", before), ("after", after)):
        print(f"{name:8}{statistics.median(speed for _, speed in runs):6.1f} tokens/s")


if __name__ == "__main__":
    main()
