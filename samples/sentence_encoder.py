"""A sentence encoder from its name to int8, on your own sentences: the steps of `pyqpipe build`, in Python.

    python samples/sentence_encoder.py CALIBRATION.txt TEST.txt -o minilm.vmfb

Each file has a sentence on each line.
"""

import argparse
import sys

import pyqpipe

NAME = "hf:sentence-transformers/all-MiniLM-L6-v2"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("test")
    parser.add_argument("-o", "--output", default="minilm.vmfb")
    parser.add_argument("--limit", type=int, default=100, help="sentences from each file (default: 100)")
    options = parser.parse_args()
    calibration, test = (pyqpipe.Sentences(file, limit=options.limit) for file in (options.calibration, options.test))

    model = pyqpipe.load(NAME)
    small = pyqpipe.compress(model, "w8a8", calibration)
    report = pyqpipe.validate(small, reference=model, data=test)
    print(small.summary(), report, sep="\n")
    if report.passed:
        report.compiled[0].save(options.output)
        first, second = pyqpipe.Encoder(options.output).encode(["A cat sleeps.", "The kitten is napping."])
        print(f"Wrote {options.output}. It gives two sentences about cats a cosine of {first @ second:.2f}.")
    return 0 if report.passed else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except pyqpipe.Error as error:
        sys.exit(f"Error: {error}")
