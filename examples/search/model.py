"""The shape of all-MiniLM-L6-v2, and how it pools. `load` brings its weights."""

import torch
import transformers

torch.manual_seed(0)  # so that a second build finds its check in the cache
config = transformers.BertConfig(
    hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
)
encoder = transformers.BertModel(config, add_pooling_layer=False).eval()


def embed(tokens, mask):
    """A unit vector for each sentence. The mask is 1 at its tokens, and 0 at the padding."""
    hidden = encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
    return torch.nn.functional.normalize((hidden * mask[..., None]).sum(1), dim=1)
