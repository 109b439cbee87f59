"""The published ONNX file of all-MiniLM-L6-v2 to int8, on your own sentences.

    pip install '.[text]' huggingface_hub
    python samples/sentence_encoder.py CALIBRATION.txt TEST.txt -o minilm.vmfb

Each file has a sentence on each line. The compiled model takes any number of sentences of any length.
"""

import argparse
import sys

from huggingface_hub import hf_hub_download

import pyqpipe

REPOSITORY = "Xenova/all-MiniLM-L6-v2"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("test")
    parser.add_argument("-o", "--output", default="minilm.vmfb")
    parser.add_argument("--limit", type=int, default=100, help="sentences from each file (default: 100)")
    options = parser.parse_args()
    tokenizer = hf_hub_download(REPOSITORY, "tokenizer.json")
    calibration, test = (
        pyqpipe.Sentences(file, tokenizer, limit=options.limit) for file in (options.calibration, options.test)
    )

    model = pyqpipe.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    small = pyqpipe.compress(model, "w8a8", calibration)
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
