import tracemalloc

import numpy as np
import pytest

from pyqpipe.samples import read_samples
from pyqpipe.session.signature import TensorSpec
from qpipe_dialect.errors import Error

IMAGES = np.arange(10 * 3 * 4 * 5, dtype=np.float32).reshape(10, 3, 4, 5)
LABELS = np.arange(10)[::-1]
TEXT = [TensorSpec("ids", "int64", ("batch", "tokens")), TensorSpec("mask", "int64", ("batch", "tokens"))]


def image(batch=1):
    return [TensorSpec("pixels", "float32", (batch, 3, 4, 5))]


def joined(samples, name="pixels"):
    return np.concatenate([batch.unpadded(batch.inputs[name]) for batch in samples])


def labels_of(samples):
    return np.concatenate([batch.labels for batch in samples]).tolist()


@pytest.mark.parametrize("store", ["memory", "npy", "npz", "compressed", "unnamed"])
@pytest.mark.parametrize(
    "array",
    [IMAGES, IMAGES[:, None], IMAGES.reshape(5, 2, 3, 4, 5), IMAGES.astype(">f8"), np.asfortranarray(IMAGES[:, None])],
)
def test_arrays_as_people_save_them(tmp_path, array, store):
    np.save(tmp_path / "npy.npy", array)
    np.savez(tmp_path / "npz.npz", pixels=array)
    np.savez_compressed(tmp_path / "compressed.npz", pixels=array)
    np.savez(tmp_path / "unnamed.npz", array)
    samples = read_samples(array if store == "memory" else next(tmp_path.glob(f"{store}.*")), image())
    assert (samples.total, [batch.count for batch in samples]) == (10, [1] * 10)
    np.testing.assert_array_equal(joined(samples), IMAGES, strict=True)


@pytest.mark.parametrize(
    "source",
    [
        list(IMAGES),
        IMAGES.tolist(),
        {"pixels": IMAGES},
        [{"pixels": IMAGES[:3]}, {"pixels": IMAGES[3:]}],
        [(x,) for x in IMAGES],
    ],
)
def test_a_fixed_batch_is_regrouped_and_filled(source):
    batches = list(read_samples(source, image(4), labels=LABELS))
    assert [(batch.count, batch.padding) for batch in batches] == [(4, 0), (4, 0), (2, 2)]
    np.testing.assert_array_equal(batches[-1].inputs["pixels"], IMAGES[[8, 9, 8, 9]])
    np.testing.assert_array_equal(joined(batches), IMAGES)
    assert labels_of(batches) == LABELS.tolist()


def test_dynamic_batches_come_as_they_are_but_small():
    items = [(np.ones(shape, np.int32), np.ones(shape, bool)) for shape in [(2, 5), (11, 7), (3,)]]
    batches = list(read_samples(items, TEXT))
    assert [batch.inputs["ids"].shape for batch in batches] == [(2, 5), (8, 7), (3, 7), (1, 3)]
    assert batches[0].inputs["mask"].dtype == np.int64


def test_a_generator_is_read_lazily_and_once():
    taken = []
    samples = read_samples(([taken.append(i) or IMAGES[i : i + 1], LABELS[i : i + 1]] for i in range(10)), image())
    assert (taken, samples.total) == ([0], None)
    assert labels_of(samples) == LABELS.tolist()
    with pytest.raises(Error, match="needed twice"):
        list(samples)


def test_what_is_kept_of_a_generator_can_be_read_again():
    some, every = (read_samples((each[None] for each in IMAGES), image()) for _ in range(2))
    some.keep(3)
    every.keep(3)
    every.keep()
    for samples in some, every, every:
        np.testing.assert_array_equal(joined(samples), IMAGES)
    again = iter(some)
    np.testing.assert_array_equal(joined(next(again) for _ in range(3)), IMAGES[:3])
    with pytest.raises(Error, match="needed twice"):
        next(again)


def test_a_loader_that_reuses_its_buffer():
    def loader():
        buffer = np.empty_like(IMAGES[0])
        for x in IMAGES:
            buffer[:] = x
            yield buffer

    np.testing.assert_array_equal(joined(read_samples(loader(), image(4))), IMAGES)


def test_scalar_inputs():
    specs = [TensorSpec("x", "float32", (1, 2)), TensorSpec("gain", "float32", ())]
    x = np.arange(6.0).reshape(3, 2)
    for gain, expected in (np.array([1.0, 2, 3]), [1, 2, 3]), (2.0, [2, 2, 2]):
        batches = list(read_samples({"x": x, "gain": gain}, specs))
        assert [batch.inputs["gain"].tolist() for batch in batches] == expected
        np.testing.assert_array_equal(joined(batches, "x"), x)


@pytest.mark.parametrize(
    "shapes",
    [
        {("sequence", 1, 2): (20, 1, 2)},
        {("?",): (100,)},
        {("n", "n"): (20, 20)},
        {(5, 2): (5, 2), (3,): (3,)},
        {("a", 2): (20, 2), ("c", 3): (30, 3)},
    ],
)
def test_a_first_axis_that_is_no_batch_is_not_cut(shapes):
    specs = [TensorSpec(f"x{i}", "float32", shape) for i, shape in enumerate(shapes)]
    batches = list(read_samples([tuple(np.ones(shape) for shape in shapes.values())] * 2, specs))
    assert [[x.shape for x in batch.inputs.values()] for batch in batches] == [list(shapes.values())] * 2


def test_a_folder_in_natural_order(tmp_path):
    for i, x in enumerate(IMAGES):
        np.save(tmp_path / f"image{i * 3}.npy", x)
    np.save(tmp_path / "labels.npy", LABELS)
    (tmp_path / "._image0.npy").write_text("left by a file manager")
    (tmp_path / "README").touch()
    samples = read_samples(tmp_path, image())
    np.testing.assert_array_equal(joined(samples), IMAGES)
    assert labels_of(samples) == LABELS.tolist()
    assert samples.notices == [f"Skipped what is not a sample file in {tmp_path}: ._image0.npy, README."]


def test_a_folder_with_a_file_for_each_input(tmp_path):
    np.save(tmp_path / "ids.npy", np.full((3, 2), 7))
    np.save(tmp_path / "mask.npy", np.ones((3, 2), int))
    (batch,) = read_samples(tmp_path, TEXT)
    assert (batch.inputs["ids"].sum(), batch.inputs["mask"].sum()) == (42, 6)


@pytest.mark.parametrize("name", ["labels", "label", "y"])
def test_labels_beside_the_inputs(tmp_path, name):
    np.savez(tmp_path / "data.npz", pixels=IMAGES, paths=np.array(["a"] * 10), **{name: LABELS[:, None]})
    samples = read_samples(tmp_path / "data.npz", image())
    assert labels_of(samples) == LABELS.tolist()
    assert samples.notices == ["Ignored 'paths' in the samples: the model has no such input."]


def test_labels_from_files(tmp_path):
    np.savez(tmp_path / "a.npz", LABELS.astype(float))
    (tmp_path / "a.txt").write_text("\ufeff" + "\r\n".join(map(str, LABELS)) + "\n\n", encoding="utf-8")
    for name in "a.npz", "a.txt":
        samples = read_samples({"pixels": IMAGES, "y": LABELS * 0}, image(), labels=tmp_path / name)
        assert labels_of(samples) == LABELS.tolist()
    (tmp_path / "a.txt").write_text("1\ncat\n")
    with pytest.raises(Error, match="line 2: 'cat'"):
        read_samples(IMAGES, image(), labels=tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("labels", "message"), [(LABELS[:9], "9 labels"), ([0] * 11, "11 labels for 10"), (LABELS / 2, "whole numbers")]
)
@pytest.mark.parametrize("wrap", [list, iter])
def test_bad_labels(labels, message, wrap):
    with pytest.raises(Error, match=message):
        list(read_samples(wrap(IMAGES), image(), labels=labels))


@pytest.mark.parametrize(
    ("source", "specs", "message"),
    [
        ({"pixel": IMAGES}, image(), "no input 'pixel'. Did you mean 'pixels'"),
        (IMAGES[..., :4], image(), r"shape \[10, 3, 4, 4\], but the model takes \[1, 3, 4, 5\]"),
        (np.moveaxis(IMAGES, 1, -1), image(), "looks channels-last"),
        (IMAGES.astype(np.uint8), image(), "pixels from 0 to 255"),
        ([IMAGES, IMAGES + np.inf], image(), "Item 1 of the samples, sample 0: Input 'pixels' holds infinity"),
        ([{"pixels": IMAGES, "y": LABELS}, IMAGES], image(), "Only some"),
        (IMAGES[:0], image(), "no samples"),
        ([], image(), "no samples"),
        (iter([]), image(), "no samples"),
        (None, image(), "Cannot read samples from NoneType"),
        ({"ids": np.ones((2, 3)), "mask": np.ones((2, 3), int)}, TEXT, "type float64, but the model takes int64"),
        ({"ids": np.ones((2, 3), int), "mask": np.ones((4, 3), int)}, TEXT, "2 for 'ids', 4 for 'mask'"),
        ({"ids": np.ones((2, 3), int), "mask": np.ones((2, 4), int)}, TEXT, "Dimension 'tokens'"),
        (np.ones((2, 3), int), TEXT, "these names: ids, mask"),
    ],
)
def test_bad_samples_are_refused_at_once(source, specs, message):
    with pytest.raises(Error, match=message):
        read_samples(source, specs)


def test_bad_files(tmp_path):
    spoilt = IMAGES.copy()
    spoilt[7, 1, 2, 3] = np.nan
    np.savez(tmp_path / "nan.npz", pixels=spoilt)
    np.save(tmp_path / "pickle.npy", np.array([{}]))
    np.save(tmp_path / "whole.npy", IMAGES)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "whole.npy").read_bytes()[:-1])
    (tmp_path / "cut.npz").write_bytes((tmp_path / "nan.npz").read_bytes()[:-100])
    (tmp_path / "text.npz").write_text("hello")
    (tmp_path / "empty").mkdir()
    for name, message in {
        "nan.npz": "nan.npz, sample 7: Input 'pixels' holds NaN",
        "pickle.npy": "pickled",
        "cut.npy": "truncated",
        "cut.npz": "truncated",
        "text.npz": "not a .npy or .npz",
        "empty": "no samples",
        "absent.npz": "No such file",
    }.items():
        with pytest.raises(Error, match=message):
            read_samples(tmp_path / name, image())


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_memory_does_not_grow_with_the_samples(tmp_path, save):
    save(tmp_path / "data.npz", x=np.zeros((400, 10_000), np.float32))
    tracemalloc.start()
    count = sum(batch.count for batch in read_samples(tmp_path / "data.npz", [TensorSpec("x", "float32", (1, 10_000))]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 400
    assert peak < 2_000_000
