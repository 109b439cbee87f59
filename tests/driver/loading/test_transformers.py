"""Tiny checkpoints that transformers, sentence-transformers and timm have saved, against their own results."""

import json
import os

import numpy as np
import pytest
from PIL import Image

import pyqpipe
from encoders import WORDS, Tiny, random_texts
from pyqpipe.loading.checkpoints.files import Checkpoint
from pyqpipe.loading.checkpoints.preprocessors import _PROCESSORS, image_rules
from pyqpipe.samples import read_samples
from pyqpipe.session.answering.images import ImageInputs
from pyqpipe.session.signature import TensorSpec
from pyqpipe.simulation.onnx_runtime import simulate

pytestmark = pytest.mark.long
os.environ["USE_HUB_KERNELS"] = "0"
transformers = pytest.importorskip("transformers", reason="transformers is not installed")
torch = pytest.importorskip("torch", reason="PyTorch is not installed")

TEXTS = [*random_texts(4), "", " A  Cát [SEP] 猫 ", "the cat " * 100]
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48, "num_hidden_layers": 2}
PHOTOS = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)) for size in ((301, 203), (90, 133))
]


def outputs(model, source, name):
    simulation = simulate(model.program)
    return [simulation.run(batch.inputs)[name][0] for batch in read_samples(source, model)]


def saved(folder, kind, head=""):
    sizes = {"dim": 32, "n_heads": 2, "hidden_dim": 48, "n_layers": 2} if kind == "distilbert" else SIZES
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 1, "max_position_embeddings": 160, "initializer_range": 0.2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens)
    (module := getattr(transformers, f"AutoModel{head}").from_config(config).eval()).save_pretrained(folder)
    tokenizer = transformers.BertTokenizer({word: at for at, word in enumerate(WORDS)}, model_max_length=150)
    tokenizer.save_pretrained(folder)
    return module, tokenizer


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        *((kind, "ForSequenceClassification") for kind in ("bert", "camembert", "distilbert", "electra", "mpnet")),
        *(("xlm-roberta", "ForTokenClassification"), ("roberta", "ForSequenceClassification")),
        *(("albert", "ForSequenceClassification"), ("deberta-v2", "ForTokenClassification")),  # by way of PyTorch
    ],
)
def test_text_models(kind, head, tmp_path):
    module, tokenizer = saved(tmp_path, kind, head)
    model, sources = pyqpipe.load(tmp_path), [*TEXTS, ("the cat " * 60, "a dog " * 30)]
    assert not [each for each in model.notices if "ignored" in each]
    for source, actual in zip(sources, outputs(model, sources, "logits"), strict=True):
        inputs = tokenizer([source], truncation=True, return_tensors="pt")
        expected = module(**{spec.name: inputs[spec.name] for spec in model.signature.inputs}).logits[0]
        np.testing.assert_allclose(actual, expected.detach(), atol=2e-4)


def test_a_vocabulary_alone_gives_the_same_tokens(tmp_path):
    model = pyqpipe.load(Tiny().write(tmp_path, {"added_tokens.json": {"dog": len(WORDS)}}))
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), [*TEXTS[4:], "a\x00\tb\u200bc", "x" * 101]
    actual = [batch.inputs["input_ids"][0].tolist() for batch in read_samples(texts, model)]
    assert actual == tokenizer(texts, truncation=True)["input_ids"]
    with pytest.raises(pyqpipe.Error, match=f"holds {len(WORDS)}, but it indexes a table"):
        list(read_samples(["a Dog"], model))


@pytest.mark.parametrize("kind", ["mpnet", "qwen2"])
def test_sentence_transformers(kind, tmp_path):
    library = pytest.importorskip("sentence_transformers", reason="sentence-transformers is not installed")
    parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SIZES, "num_key_value_heads", 2)
        saved(tmp_path / "plain", kind)
    steps = [
        parts.Transformer(str(tmp_path / "plain"), max_seq_length=140),
        parts.Pooling(32, ("lasttoken", "max", "weightedmean", "cls", "mean_sqrt_len_tokens")),
        *(parts.Dense(160, 24), parts.LayerNorm(24), parts.Dropout(), parts.Normalize()),
    ]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    library.SentenceTransformer(modules=steps, truncate_dim=20, **prompts).save(
        str(tmp_path / "all"), create_model_card=False
    )
    expected = library.SentenceTransformer(str(tmp_path / "all")).encode(TEXTS)
    np.testing.assert_allclose(
        outputs(pyqpipe.load(tmp_path / "all"), TEXTS, "sentence_embedding"), expected, atol=1e-4
    )


def test_a_cross_encoder_keeps_its_activation(tmp_path):
    library = pytest.importorskip("sentence_transformers", reason="sentence-transformers is not installed")
    saved(tmp_path / "plain", "bert")
    ranker = library.CrossEncoder(str(tmp_path / "plain"), activation_fn=torch.nn.Identity(), max_length=20)
    ranker.save(str(tmp_path / "all"), create_model_card=False)
    model, pairs = pyqpipe.load(tmp_path / "all"), list(zip(TEXTS[:4], TEXTS[::-1], strict=False))
    assert json.loads(model.attached("usage.json"))["activation"] == "none"
    np.testing.assert_allclose(np.ravel(outputs(model, pairs, "logits")), ranker.predict(pairs), atol=1e-4)


CHANGES = [{}, {"size": 290}, {"size": 400, "do_normalize": False, "rescale_factor": 0.01, "resample": 0}]


@pytest.mark.parametrize("changes", CHANGES)
@pytest.mark.parametrize("kind", _PROCESSORS)
def test_image_processors(kind, changes, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": f"{kind}ImageProcessor"} | changes)
    )
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(tmp_path)
    # The one's own defaults crop more than there is, and the other would resize only the shorter side.
    if (kind, bool(changes)) in (("MobileViT", False), ("Siglip", True)):
        with pytest.raises(pyqpipe.Error, match="size"):
            image_rules(Checkpoint(tmp_path))
        return
    for _ in range(2):  # as it was typed, and as transformers saves it
        inputs = ImageInputs([TensorSpec("x", "float32", ("n", 3, "h", "w"))], image_rules(Checkpoint(tmp_path)))
        for photo in PHOTOS:
            np.testing.assert_allclose(inputs.arrays(photo, [])["x"], processor(photo)["pixel_values"], atol=1e-5)
        processor.save_pretrained(tmp_path)


def test_an_image_encoder_without_a_pooler_gives_no_vectors(tmp_path):
    config = transformers.ViTConfig(**SIZES, image_size=32, patch_size=8)
    (module := transformers.ViTModel(config, add_pooling_layer=False).eval()).save_pretrained(tmp_path)
    (processor := transformers.ViTImageProcessorPil(size=32)).save_pretrained(tmp_path)
    model = pyqpipe.load(tmp_path)
    assert [spec.name for spec in model.signature.outputs] == ["last_hidden_state"]
    expected = module(**processor(PHOTOS, return_tensors="pt")).last_hidden_state.detach()
    np.testing.assert_allclose(outputs(model, PHOTOS, "last_hidden_state"), expected, atol=1e-4)


def test_sound_comes_as_arrays(tmp_path):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 8), "conv_stride": (10, 8), "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embedding_groups=2)
    (module := transformers.Wav2Vec2ForCTC(config).eval()).save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    model, sound = pyqpipe.load(tmp_path), torch.randn(1, 3001)
    assert "does not apply its preprocessor_config.json" in model.notices[-1]
    np.testing.assert_allclose(outputs(model, sound, "logits"), module(sound).logits.detach(), atol=1e-4)


def test_timm(tmp_path):
    timm = pytest.importorskip("timm", reason="timm is not installed")
    module = timm.create_model("test_resnet", num_classes=3).eval()
    timm.models._hub.save_for_hf(module, tmp_path, {"label_names": ["a", "b", "c"]}, safe_serialization=True)
    model = pyqpipe.load(tmp_path)
    assert json.loads(model.attached("usage.json"))["labels"] == ["a", "b", "c"]
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    pixels = torch.stack([prepare(photo) for photo in PHOTOS])
    np.testing.assert_allclose(
        [batch.inputs["pixel_values"][0] for batch in read_samples(PHOTOS, model)], pixels, atol=1e-5
    )
    np.testing.assert_allclose(outputs(model, PHOTOS, "logits"), module(pixels).detach(), atol=1e-4)
