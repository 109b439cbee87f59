"""The zoo's models, and samples for them."""

import csv
import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import pyqpipe
from ocr_samples import rendered
from peers import ort
from pyqpipe.samples import read_samples
from pyqpipe.session.signature import TensorSpec
from pyqpipe.support.files import writing

TOKENS = 128
COUNTS = {"calib": 16, "eval": 8}
OCR = {"ocr-recognizer": 32, "ocr-detector": 16}  # samples in each split

_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_RATE = 16000


@dataclass(frozen=True)
class Entry:
    repository: str  # empty for a model with random weights
    outputs: tuple[str, ...] = ("logits",)
    input: str = "input_ids"
    shape: tuple[int, ...] = (TOKENS,)


_HIDDEN = ("last_hidden_state",)
ZOO = {
    "bert-ner": Entry("dslim/bert-base-NER"),
    "roberta": Entry("FacebookAI/roberta-base", _HIDDEN),
    "distilbert-squad": Entry("distilbert/distilbert-base-cased-distilled-squad", ("start_logits", "end_logits")),
    "dinov2": Entry("facebook/dinov2-small", _HIDDEN, "pixel_values", (3, 224, 224)),
    "whisper-encoder": Entry("openai/whisper-tiny", _HIDDEN, "input_features", (80, 3000)),
    "t5-encoder": Entry("google-t5/t5-small", _HIDDEN),
    "wav2vec2": Entry("facebook/wav2vec2-base-960h", input="input_values", shape=(32000,)),
    "gpt2": Entry("openai-community/gpt2"),
    "smollm2": Entry("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "detr": Entry("facebook/detr-resnet-50", ("logits", "pred_boxes"), "pixel_values", (3, 384, 384)),
    "unet": Entry("", input="pixel_values", shape=(3, 128, 128)),
    "lstm": Entry("", input="frames", shape=(100, 80)),
}


def _passages(data: Path, split: str, count: int | None = None) -> list[str]:
    """Paragraphs of WikiText-2, some of which fill 128 tokens. The two splits come from its two halves."""
    lines = (data / "wikitext2/valid.txt").read_text(encoding="utf-8").replace("<unk>", "").splitlines()
    paragraphs = [" ".join(line.split()) for line in lines if len(line) > 300]
    half, count = len(paragraphs) // 2, count or COUNTS[split]
    return paragraphs[half * (split == "calib") :][: half : half // count][:count]


def _speech(texts: list[str], seconds: float) -> Iterator[np.ndarray]:
    """A synthetic voice that takes letters for phonemes: not English, but with the sound of speech."""
    settings = json.loads(Path(hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json")).read_text(encoding="utf-8"))
    voice, known = ort.InferenceSession(hf_hub_download(*_VOICE)), settings["phoneme_id_map"]
    for text in texts:
        ids = [known[each][0] for letter in f"^{text[:50].lower()}$" if letter in known for each in (letter, "_")]
        feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0, 1, 0], np.float32)}
        wave = voice.run(None, feeds)[0].ravel()
        size = len(wave) * _RATE // settings["audio"]["sample_rate"]
        yield np.resize(np.fft.irfft(np.fft.rfft(wave), size) * size / len(wave), int(seconds * _RATE))


def _sounds(name: str, data: Path, split: str) -> np.ndarray:
    import transformers

    waves = list(_speech(_passages(data, split), 2 if name == "wav2vec2" else 8))
    extractor = transformers.AutoFeatureExtractor.from_pretrained(ZOO[name].repository or "openai/whisper-tiny")
    features = extractor(waves, sampling_rate=_RATE, return_tensors="np")[extractor.model_input_names[0]]
    return np.array(features if ZOO[name].repository else features[..., : ZOO[name].shape[0]].swapaxes(1, 2))


def _source(name: str, data: Path, split: str, folder: Path) -> object:
    if ZOO[name].input == "input_ids":
        import transformers

        transformers.AutoTokenizer.from_pretrained(ZOO[name].repository).save_pretrained(folder)
        (folder / "passages.txt").write_text("\n".join(_passages(data, split)), encoding="utf-8")
        return pyqpipe.Sentences(folder / "passages.txt", folder)
    if ZOO[name].input != "pixel_values":
        return _sounds(name, data, split)
    with (data / "imagenet/labels.csv").open(encoding="utf-8", newline="") as file:
        for row in (row for row in csv.DictReader(file) if row["split"] == split):
            (folder / row["file"]).symlink_to((data / "imagenet" / row["file"]).resolve())
    return pyqpipe.Images(folder, normalize="imagenet", limit=COUNTS[split])


def prepare(name: str, split: str, data: Path, folder: Path) -> Path:
    """The path of the samples in `folder`, which are written if they are not there yet."""
    path = folder / f"{name}.{split}.npz"
    if not path.exists() and name in OCR:
        with writing(path) as (temporary,):
            np.savez(temporary, x=rendered(name, _passages(data, split, 32)[: OCR[name]], int(split == "eval")))
    elif not path.exists():
        entry = ZOO[name]
        names, dtype = (
            ([entry.input, "attention_mask"], "int64") if entry.input == "input_ids" else ([entry.input], "float32")
        )
        specs = [TensorSpec(each, dtype, (1, *entry.shape)) for each in names]
        with tempfile.TemporaryDirectory() as scratch, writing(path) as (temporary,):
            batches = [batch.inputs for batch in read_samples(_source(name, data, split, Path(scratch)), specs)]
            np.savez(temporary, **{each: np.concatenate([batch[each] for batch in batches]) for each in names})
    return path
