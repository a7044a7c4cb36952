"""Finds the sentences that are nearest in meaning to a query.

Needs the minilm wheel, tokenizers 0.x and huggingface_hub, and no torch.
"""

import argparse
from pathlib import Path

import minilm
import numpy as np
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256
BATCH = 32
SENTENCES = [
    "The bakery on the corner opens at six.",
    "A compiler translates source code into machine code.",
    "Heavy rain is expected along the coast tomorrow.",
    "She scored twice in the second half.",
    "Knead the dough, and let it rise for an hour.",
    "The telescope found water on a distant planet.",
]


class Embedder:
    def __init__(self, folder: Path) -> None:
        self._encoder = minilm.load(folder)
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.enable_truncation(LONGEST)
        self._tokenizer.enable_padding()

    def __call__(self, sentences: list[str]) -> np.ndarray:
        starts = range(0, len(sentences), BATCH)
        return np.concatenate([self._embed(sentences[at : at + BATCH]) for at in starts])

    def _embed(self, sentences: list[str]) -> np.ndarray:
        encoded = self._tokenizer.encode_batch(sentences)
        tokens = np.array([each.ids for each in encoded])
        mask = np.array([each.attention_mask for each in encoded])
        return self._encoder.embed(tokens, mask)


def download() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["model.safetensors", "tokenizer.json"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query", nargs="?", default="Will I need an umbrella?")
    parser.add_argument("--lines", type=Path, help="a text file to search, a sentence to a line")
    parser.add_argument("--checkpoint", type=Path, help=f"a folder; by default {MODEL}")
    arguments = parser.parse_args()
    sentences = arguments.lines.read_text().splitlines() if arguments.lines else SENTENCES
    embed = Embedder(arguments.checkpoint or download())
    scores = embed(sentences) @ embed([arguments.query])[0]
    for at in np.argsort(-scores)[:3]:
        print(f"{scores[at]:5.2f}  {sentences[at]}")


if __name__ == "__main__":
    main()
