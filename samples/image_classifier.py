"""ResNet-18 from a PyTorch module to int8, on your own photographs. For a checkpoint, `pyqpipe build` does this too.

    pip install '.[torch]'
    python samples/image_classifier.py CALIBRATION_FOLDER TEST_FOLDER -o resnet18.vmfb

About 100 photographs are enough to calibrate. Test on others. docs/data.md says how to give them labels.
"""

import argparse
import sys

import torch
from transformers import AutoModelForImageClassification

import pyqpipe


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("calibration")
    parser.add_argument("test")
    parser.add_argument("-o", "--output", default="resnet18.vmfb")
    parser.add_argument("--limit", type=int, default=100, help="photographs from each folder (default: 100)")
    options = parser.parse_args()
    calibration, test = (
        pyqpipe.Images(folder, resize=256, normalize="imagenet", limit=options.limit)
        for folder in (options.calibration, options.test)
    )

    module = AutoModelForImageClassification.from_pretrained("microsoft/resnet-18", use_kernels=False)
    model = pyqpipe.load(module, example_inputs=torch.zeros(1, 3, 224, 224))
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
