"""Trains a small convolutional network on handwritten digits, and saves it with its data.

    python samples/digits.py OUT_DIR

This writes digits.onnx, calibration.npz (training images) and test.npz (held-out images and their labels). It takes
seconds, in NumPy, and downloads nothing.

The 8 x 8 images come with scikit-learn. They are from "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak (1998), in the UCI Machine Learning Repository.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

EPOCHS = 6
BATCH = 32
LEARNING_RATE = 3e-3


class Dense:
    """A fully connected layer. `backward` takes its output's gradient, keeps its own, and returns its input's."""

    def __init__(self, inputs: int, outputs: int, random: np.random.Generator) -> None:
        self.weight = (random.standard_normal((inputs, outputs)) / np.sqrt(inputs)).astype(np.float32)
        self.bias = np.zeros(outputs, np.float32)

    def forward(self, x: np.ndarray) -> np.ndarray:
        self.x = x
        return x @ self.weight + self.bias

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        self.gradients = self.x.T @ gradient, gradient.sum(axis=0)
        return gradient @ self.weight.T


class Conv(Dense):
    """A padded 3 x 3 convolution, channels last: a dense layer over the window round each pixel."""

    def __init__(self, inputs: int, outputs: int, random: np.random.Generator) -> None:
        super().__init__(9 * inputs, outputs, random)

    def forward(self, x: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), axis=(1, 2))
        return super().forward(np.moveaxis(windows, 3, 5).reshape(-1, len(self.weight))).reshape(*x.shape[:3], -1)

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        count, height, width, channels = gradient.shape
        windows = super().backward(gradient.reshape(-1, channels)).reshape(count, height, width, 3, 3, -1)
        padded = np.zeros((count, height + 2, width + 2, windows.shape[-1]), np.float32)
        for row, column in np.ndindex(3, 3):
            padded[:, row : row + height, column : column + width] += windows[:, :, :, row, column]
        return padded[:, 1:-1, 1:-1]


class Network:
    """Two convolutions with a max pool between them, a residual block, and two dense layers."""

    def __init__(self, random: np.random.Generator) -> None:
        self.stem, self.widen = Conv(1, 32, random), Conv(32, 48, random)
        self.block1, self.block2 = Conv(48, 48, random), Conv(48, 48, random)
        self.hidden, self.classifier = Dense(4 * 4 * 48, 64, random), Dense(64, 10, random)
        self.layers = self.stem, self.widen, self.block1, self.block2, self.hidden, self.classifier

    def forward(self, images: np.ndarray) -> np.ndarray:
        stem = relu(self.stem.forward(images.reshape(-1, 8, 8, 1))).reshape(-1, 4, 2, 4, 2, 32)
        pooled = stem.max(axis=(2, 4))
        wide = relu(self.widen.forward(pooled))
        inner = relu(self.block1.forward(wide))
        block = relu(self.block2.forward(inner) + wide)
        hidden = relu(self.hidden.forward(block.reshape(len(images), -1)))
        self.activations = stem, pooled, wide, inner, block, hidden
        return self.classifier.forward(hidden)

    def backward(self, gradient: np.ndarray) -> None:
        stem, pooled, wide, inner, block, hidden = self.activations
        gradient = self.classifier.backward(gradient) * (hidden > 0)
        shortcut = self.hidden.backward(gradient).reshape(block.shape) * (block > 0)
        gradient = self.block2.backward(shortcut) * (inner > 0)
        gradient = (self.block1.backward(gradient) + shortcut) * (wide > 0)
        gradient = self.widen.backward(gradient) * (pooled > 0)
        gradient = gradient[:, :, None, :, None] * (stem == pooled[:, :, None, :, None])
        self.stem.backward(gradient.reshape(-1, 8, 8, 32))


def relu(x: np.ndarray) -> np.ndarray:
    return np.maximum(x, 0)


def train(images: np.ndarray, labels: np.ndarray, random: np.random.Generator) -> Network:
    """Adam on the cross-entropy, with a learning rate that falls to zero."""
    network = Network(random)
    parameters = [array for layer in network.layers for array in (layer.weight, layer.bias)]
    moments = [(np.zeros_like(array), np.zeros_like(array)) for array in parameters]
    order = np.concatenate([random.permutation(len(images)) for _ in range(EPOCHS)])
    batches = np.array_split(order, len(order) // BATCH)
    # Smoothed targets keep the gradients from vanishing into subnormal numbers, which are slow.
    targets = np.eye(10, dtype=np.float32) * 0.9 + 0.01
    for step, batch in enumerate(batches, 1):
        logits = network.forward(images[batch])
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        network.backward((odds / odds.sum(axis=1, keepdims=True) - targets[labels[batch]]) / len(batch))
        gradients = [gradient for layer in network.layers for gradient in layer.gradients]
        rate = LEARNING_RATE * (1 - step / len(batches)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        for parameter, gradient, (mean, square) in zip(parameters, gradients, moments, strict=True):
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient * gradient - square)
            parameter -= rate * mean / (np.sqrt(square) + 1e-8)
    return network


def to_onnx(network: Network) -> onnx.ModelProto:
    """The network for one image, channels first."""
    nodes, weights = [], []

    def node(op: str, name: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [output or f"{name}_out"], name, **attributes))
        return nodes[-1].output[0]

    def constants(name: str, weight: np.ndarray, bias: np.ndarray) -> list[str]:
        pair = [numpy_helper.from_array(weight, f"{name}.weight"), numpy_helper.from_array(bias, f"{name}.bias")]
        weights.extend(pair)
        return [tensor.name for tensor in pair]

    def conv(name: str, x: str) -> str:
        layer = getattr(network, name)
        weight = layer.weight.reshape(3, 3, -1, len(layer.bias)).transpose(3, 2, 0, 1)
        return node("Conv", name, x, *constants(name, weight, layer.bias), kernel_shape=[3, 3], pads=[1, 1, 1, 1])

    x = node("Relu", "stem_relu", conv("stem", "image"))
    x = node("MaxPool", "pool", x, kernel_shape=[2, 2], strides=[2, 2])
    wide = node("Relu", "widen_relu", conv("widen", x))
    x = node("Relu", "block1_relu", conv("block1", wide))
    x = node("Relu", "block2_relu", node("Add", "residual", conv("block2", x), wide))
    x = node("Flatten", "flatten", x)
    hidden = network.hidden.weight.reshape(4, 4, 48, -1).transpose(3, 2, 0, 1).reshape(-1, 48 * 4 * 4)
    x = node("Gemm", "hidden", x, *constants("hidden", hidden, network.hidden.bias), transB=1)
    x = node("Relu", "hidden_relu", x)
    last = constants("classifier", network.classifier.weight.T, network.classifier.bias)
    node("Gemm", "classifier", x, *last, output="logits", transB=1)
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 1, 8, 8])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 10])
    graph = helper.make_graph(nodes, "digits", [image], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT_DIR")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)

    random = np.random.default_rng(0)
    pixels, labels = load_digits(return_X_y=True)
    images = (pixels / 16).astype(np.float32).reshape(-1, 1, 8, 8)
    test, training = np.split(random.permutation(len(images)), [360])
    with threadpool_limits(1):  # More threads gain nothing, and their number would change the sums' rounding.
        network = train(images[training], labels[training], random)

    onnx.save(to_onnx(network), out / "digits.onnx")
    np.savez(out / "calibration.npz", image=images[training[:100]])
    np.savez(out / "test.npz", image=images[test], labels=labels[test])
    accuracy = np.mean(network.forward(images[test]).argmax(axis=1) == labels[test])
    weights = sum(layer.weight.size for layer in network.layers)
    print(f"Wrote {out / 'digits.onnx'}: {weights:,} weights, right on {accuracy:.1%} of {len(test)} held-out digits.")


if __name__ == "__main__":
    main()
