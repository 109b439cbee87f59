import numpy as np
import pytest
from safetensors.numpy import load_file

from qpipe_dialect.errors import Error
from qpipe_dialect.store import WeightStore, digest

ARRAYS = {
    "strided": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "scalar": np.array(2, np.float16),
    "empty": np.zeros((0, 3), np.int8),
    'a "name"/\N{GREEK SMALL LETTER ALPHA}': np.array([True, False]),
}


def test_a_key_is_never_reused():
    store = WeightStore()
    keys = [store.add(name, np.array(number)) for number, name in enumerate(["w.2", "w", "w", "w", "__metadata__"])]
    assert keys[:2] == ["w.2", "w"] and "__metadata__" not in store
    assert [int(store[key]) for key in keys] == [0, 1, 2, 3, 4]


def test_entries_are_read_only_and_subsets_share_them():
    array = np.zeros(3)
    store = WeightStore({"kept": array, "other": array})
    part = store.subset(["kept"])
    part.add("new", array)
    assert (list(part), list(store)) == (["kept", "new"], ["kept", "other"])
    assert np.shares_memory(part["kept"], array) and array.flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        part["kept"][0] = 1


def test_an_entry_is_read_only_when_it_is_asked_for():
    reads = []
    store = WeightStore({"lazy": lambda: reads.append(1) or np.ones(2)}).subset(["lazy"])
    assert "lazy" in store and len(store) == 1 and not reads
    assert store["lazy"].tolist() == [1, 1] and reads == [1]


def test_a_saved_store_is_plain_safetensors_with_the_same_bytes_each_time(tmp_path):
    WeightStore(ARRAYS).save(tmp_path / "first", "label")
    store, label = WeightStore.open(tmp_path / "first")
    assert label == "label"
    for loaded in store, load_file(tmp_path / "first"):
        assert loaded.keys() == ARRAYS.keys()
        for key, array in ARRAYS.items():
            np.testing.assert_array_equal(loaded[key], array, strict=True)
    store.save(tmp_path / "second", "label")
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_missing_or_cut_file_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(Error, match=r"model\.safetensors is missing"):
        WeightStore.open(path)
    WeightStore(ARRAYS).save(path, "")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Error, match=r"model\.safetensors is damaged or truncated"):
        WeightStore.open(path)


def test_a_digest_tells_types_shapes_and_values_apart_but_not_layouts():
    array = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert digest([array]) == digest([np.asfortranarray(array)])
    others = array, array.view(np.uint32), array.reshape(3, 2), array + 1
    assert len({digest([each]) for each in others} | {digest(array)}) == 5
