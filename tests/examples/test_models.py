"""The two whole models, on their real checkpoints, in a process that cannot import torch."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parents[2]
SENTENCES = ["A short one.", "Will I need an umbrella tomorrow, or can I leave it at home?", "Né"]
QUESTION = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"


def checkpoint(name):
    try:
        return snapshot_download(
            name, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"]
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")


def without_torch(example, site, *flags):
    """Builds the example, and returns a function that runs code beside it and reads its JSON."""
    folder = ROOT / "examples" / example
    targets = ["--cpu", "avx2", "--cuda", "none", "--format", "package", "-o", site, *flags]
    subprocess.run([sys.executable, "-m", "aot", "build", folder, *targets], check=True, cwd=ROOT)
    assert sum(file.stat().st_size for file in site.rglob("*")) < 10e6

    def run(code):
        prelude = "import json, pathlib, sys\nsys.modules['torch'] = None\n"
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), str(folder)])}
        command = [sys.executable, "-B", "-c", prelude + textwrap.dedent(code)]
        return json.loads(subprocess.check_output(command, env=environment))

    return run


def test_search_gives_the_embeddings_of_transformers(tmp_path):
    folder = checkpoint("sentence-transformers/all-MiniLM-L6-v2")
    found = without_torch("search", tmp_path)(f"""
        from search import Embedder
        print(json.dumps(Embedder(pathlib.Path({folder!r}))({SENTENCES!r}).tolist()))
    """)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(folder)(**batch).last_hidden_state.detach()
    mask = batch["attention_mask"][..., None]
    wanted = torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))
    torch.testing.assert_close(torch.tensor(found), wanted, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_chat_gives_the_greedy_tokens_of_transformers(tmp_path):
    folder = checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompts = [tokenizer.encode(x) for x in (QUESTION, "Once upon a time, a small compiler")]
    exact, rounded = without_torch("chat", tmp_path)(f"""
        import chat, smollm
        model = smollm.load({folder!r})
        steps = model.step, model.step_4bit
        print(json.dumps([[list(chat.generate(f, x, 32)) for x in {prompts}] for f in steps]))
    """)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, found in zip(prompts, exact, strict=True):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=32, do_sample=False)
        assert found == wanted[0, len(prompt) :].tolist()
    assert "Paris" in tokenizer.decode(rounded[0])
