"""How close a model's answers are to those of its float original."""

import numpy as np


def answer(model: str, inputs: dict[str, np.ndarray], output: np.ndarray) -> np.ndarray:
    """The rows of one call's output that a user would read."""
    if model == "minilm":
        mask = inputs["attention_mask"][..., None].astype(output.dtype)
        return (output * mask).sum(axis=1) / mask.sum(axis=1)
    if model == "distilgpt2":
        return output[0, 15::16].copy()  # All the positions' logits would take gigabytes.
    return output


def compare(model: str, answers: np.ndarray, reference: np.ndarray, labels: np.ndarray | None) -> dict[str, float]:
    """Figures by name. The first is the one by which the model is judged."""
    answers, reference = answers.astype(np.float64), reference.astype(np.float64)
    figures = {}
    if model == "minilm":
        norms = np.linalg.norm(answers, axis=1) * np.linalg.norm(reference, axis=1)
        figures["mean cosine"] = np.mean(np.sum(answers * reference, axis=1) / norms)
    else:
        figures["same top-1, %"] = 100 * np.mean(answers.argmax(axis=1) == reference.argmax(axis=1))
    if labels is not None:
        figures["accuracy, %"] = 100 * np.mean(answers.argmax(axis=1) == labels)
    with np.errstate(divide="ignore"):
        figures["SNR, dB"] = 10 * np.log10(np.sum(reference**2) / np.sum((answers - reference) ** 2))
    return {name: float(value) for name, value in figures.items()}
