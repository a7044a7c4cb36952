"""Image classes, with the shape of ResNet-18."""

import os

import torch
import transformers

torch.manual_seed(0)
DTYPE = getattr(torch, os.environ.get("MODEL_DTYPE", "float32"))
config = transformers.ResNetConfig(
    layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
)
model = transformers.ResNetForImageClassification(config).to(DTYPE).eval()


def classify(pixels):
    return model(pixels.to(DTYPE)).logits


CASES = {
    "one": (classify, (torch.randn(1, 3, 224, 224),)),
    "eight": (classify, (torch.randn(8, 3, 224, 224),)),
}
