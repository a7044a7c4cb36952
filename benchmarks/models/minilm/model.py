"""Sentence embeddings, with the shape of all-MiniLM-L6-v2."""

import os

import torch
import transformers

torch.manual_seed(0)
DTYPE = getattr(torch, os.environ.get("MODEL_DTYPE", "float32"))
config = transformers.BertConfig(
    hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)
model = transformers.BertModel(config).to(DTYPE).eval()


def embed(tokens, mask):
    hidden = model(input_ids=tokens, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1), dim=1)


def sentences(count, length):
    lengths = torch.randint(length // 2, length + 1, (count, 1))
    return torch.randint(30000, (count, length)), (torch.arange(length) < lengths).long()


CASES = {"query": (embed, sentences(1, 16)), "batch": (embed, sentences(8, 128))}
