"""DistilGPT-2 from PyTorch to 4-bit weights, rounded with the help of your own text.

    pip install '.[torch]'
    python samples/language_model.py CALIBRATION.txt TEST.txt -o distilgpt2.vmfb

Each file has a paragraph on each line. The model scores the next token at each position of up to 128.
benchmarks/generation.py generates text, with a cache of keys and values.
"""

import argparse
import sys

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM

import pyqpipe

REPOSITORY = "distilbert/distilgpt2"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("test")
    parser.add_argument("-o", "--output", default="distilgpt2.vmfb")
    parser.add_argument("--limit", type=int, default=64, help="paragraphs from each file (default: 64)")
    options = parser.parse_args()
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    calibration, test = (
        pyqpipe.Sentences(file, tokenizer, limit=options.limit) for file in (options.calibration, options.test)
    )

    module = AutoModelForCausalLM.from_pretrained(REPOSITORY, use_cache=False, use_kernels=False)
    example = {"input_ids": torch.arange(16)[None]}
    model = pyqpipe.load(module, example_inputs=example, dynamic_shapes={"input_ids": {1: "tokens"}})
    small = pyqpipe.compress(model, "w4", calibration)
    report = pyqpipe.validate(small, reference=model, data=test)
    print(small.summary(), report, sep="\n")
    if report.passed:
        report.compiled[0].save(options.output)
        print(f"Wrote {options.output}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pyqpipe.Error as error:
        sys.exit(f"Error: {error}")
