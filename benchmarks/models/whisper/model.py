"""A speech encoder, with the shape of whisper-tiny's."""

import os

import torch
import transformers

torch.manual_seed(0)
DTYPE = getattr(torch, os.environ.get("MODEL_DTYPE", "float32"))
config = transformers.WhisperConfig(
    d_model=384, encoder_layers=4, encoder_attention_heads=6, encoder_ffn_dim=1536
)
model = transformers.WhisperModel(config).encoder.to(DTYPE).eval()


def encode(mel):
    return model(mel.to(DTYPE)).last_hidden_state


CASES = {"30 seconds": (encode, (torch.randn(1, 80, 3000),))}
