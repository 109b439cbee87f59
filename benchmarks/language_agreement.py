"""Holds float language models against transformers: 64 greedy tokens, and the logits after each token.

    PYTHONPATH=tests python benchmarks/language_agreement.py [MODEL ...]

A model is a checkpoint, or the name of an architecture for the tests' tiny random one. It needs transformers.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyqpipe
from checkpoints import CONFIGS, config_of, write_checkpoint

REAL = ("hf:HuggingFaceTB/SmolLM2-135M-Instruct", "hf:distilbert/distilgpt2")
TEXT = (
    "Grüße 🙂! Explain, step by step and for a reader who has never seen one, how a compiler turns text into a program."
)
TOKENS, TOLERANCE = 64, 1e-4  # the second is a share of the largest logit


def agrees(source: str) -> bool:
    name = source.removeprefix("hf:")
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False),
    )
    ours, chat = pyqpipe.Generator(pyqpipe.compile(source), threads=1), [{"role": "user", "content": TEXT}]
    if ours.has_chat_template:
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    else:
        prompt = tokenizer(TEXT)["input_ids"]
    with torch.no_grad():
        ids = torch.tensor([prompt])
        tokens = theirs.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=TOKENS, eos_token_id=None
        )
        wanted = theirs(tokens).logits[0].numpy()
    text = "".join(ours.generate(chat if ours.has_chat_template else TEXT, TOKENS, stop_tokens=()))
    same = list(ours.tokens) == tokens[0].tolist() and len(ours.tokens) == len(prompt) + TOKENS
    same_text = text == tokenizer.decode(tokens[0, len(prompt) :], skip_special_tokens=True)
    ours.reset()
    parts = [prompt, *tokens[0, len(prompt) :, None].tolist()]
    error = abs(np.concatenate([ours.feed(part, all_logits=True) for part in parts]) - wanted).max() / abs(wanted).max()
    print(f"{Path(name).name}: same tokens {same}, same text {same_text}, largest error {error:.1e}", flush=True)
    return same and same_text and error < TOLERANCE


def main() -> int:
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or (*CONFIGS, *REAL):
            if name in CONFIGS:
                write_checkpoint(Path(folder, name), config_of(name))
            results.append(agrees(str(Path(folder, name)) if name in CONFIGS else name))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
