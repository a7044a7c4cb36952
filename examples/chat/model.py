"""A step of SmolLM2-135M-Instruct over a key-value cache. `load` brings its weights."""

import copy

import torch
import transformers
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

GROUP = 32

torch.manual_seed(0)  # so that a second build finds its check in the cache
config = transformers.LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    rms_norm_eps=1e-5,
    rope_theta=100_000,
    tie_word_embeddings=True,
)
decoder = transformers.LlamaForCausalLM(config).eval()


class Cache:
    """What transformers asks of a cache, over one array that the caller keeps."""

    def __init__(self, store, start):
        self.store, self.start = store, start

    def update(self, keys, values, layer, *_, **__):
        kept = self.store[layer]
        kept[0, :, self.start :] = keys[0]
        kept[1, :, self.start :] = values[0]
        return kept[0, None], kept[1, None]


class In4Bits(nn.Module):
    """Rounds to 16 levels in each group, whose value of largest magnitude takes the level -8.

    The packed codes and their scales are the fewest bytes that the result can be computed from. So
    the built package makes them once, and keeps only them.
    """

    def forward(self, weight):
        groups = weight.unflatten(1, (-1, GROUP))
        low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        scales = (torch.where(high > -low, high, low) / -8).half()
        codes = ((groups / scales).nan_to_num().round() + 8).clamp(0, 15).to(torch.uint8)
        packed = codes[..., 0::2] | codes[..., 1::2] << 4
        unpacked = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
        return ((unpacked.float() - 8) * scales).flatten(1)


class In8Bits(nn.Module):
    def forward(self, weight):
        groups = weight.unflatten(1, (-1, GROUP))
        scales = (groups.abs().amax(-1, keepdim=True) / 127).half()
        codes = (groups / scales).nan_to_num().round().clamp(-127, 127).to(torch.int8)
        return (codes.float() * scales).flatten(1)


def quantized(model):
    """A copy that shares the model's weights, and rounds each matrix as it reads it."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for layer in [x for x in twin.modules() if isinstance(x, nn.Linear | nn.Embedding)]:
        # The table of tokens is more delicate than the rest.
        is_table = layer.weight is model.lm_head.weight
        register_parametrization(layer, "weight", In8Bits() if is_table else In4Bits(), unsafe=True)
    return twin


small_decoder = quantized(decoder)


def _step(model, tokens, cache):
    end = cache.shape[3]
    start = end - tokens.shape[0]
    positions = torch.arange(start, end, device=tokens.device)
    seen = torch.arange(end, device=tokens.device) <= positions[:, None]
    arguments = tokens[None], seen[None, None], positions[None], Cache(cache, start)
    return model(*arguments, logits_to_keep=1).logits[0, 0]


def step(tokens, cache):
    """The next token's logits. The keys and values of `tokens` fill the cache's last places."""
    return _step(decoder, tokens, cache)


def step_4bit(tokens, cache):
    """As `step`, with 4-bit matrices."""
    return _step(small_decoder, tokens, cache)


def sample(logits, temperature, top_p):
    """A token from the 50 likeliest, cut to the fewest that hold `top_p`."""
    best, tokens = logits.topk(50)
    chances = (best / temperature).softmax(-1)
    likelier = nn.functional.pad(chances, (1, -1)).cumsum(-1)
    return tokens[torch.multinomial(chances * (likelier <= top_p), 1)]
