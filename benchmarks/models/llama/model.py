"""A language model's step over a key-value cache, with the shape of SmolLM2-135M."""

import os

import torch
import transformers

torch.manual_seed(0)
DTYPE = getattr(torch, os.environ.get("MODEL_DTYPE", "float32"))
config = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
model = transformers.LlamaForCausalLM(config).to(DTYPE).eval()


class Cache:
    def __init__(self, store, positions):
        self.store, self.positions = store, positions

    def update(self, keys, values, layer, *_, **__):
        kept = self.store[layer]
        return kept[0].index_copy_(2, self.positions, keys), kept[1].index_copy_(
            2, self.positions, values
        )


def step(tokens, positions, cache):
    seen = torch.arange(cache.shape[4], device=tokens.device) <= positions[:, None]
    return model(
        tokens, seen[None, None], positions[None], Cache(cache, positions), logits_to_keep=1
    ).logits


def after(start, count):
    cache = torch.randn(30, 2, 1, 3, 256, 64).to(DTYPE)
    return torch.randint(49152, (1, count)), torch.arange(start, start + count), cache


def samples(sizes, dtypes):
    batch, count, length = sizes["B"], sizes["S"], sizes["L"]
    cache = torch.randn(30, 2, batch, 3, length, 64).to(DTYPE)
    return {
        "tokens": torch.randint(49152, (batch, count)),
        "positions": torch.arange(length - count, length),
        "cache": cache,
    }


CASES = {"prompt": (step, after(0, 128)), "next token": (step, after(200, 1))}
