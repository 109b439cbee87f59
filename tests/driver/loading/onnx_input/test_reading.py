import gc
import tracemalloc

import numpy as np
import onnx
import pytest

from driver.loading.onnx_input.onnx_cases import build, clean, ops, random
from pyqpipe.loading.onnx_input import read_model
from qpipe_dialect.errors import Error

WEIGHT = random(256, 128)


def linear(weight=WEIGHT):
    return build("(float[n, 256] x) => (float[n, 128] y) { p = MatMul(x, w) y = Add(p, b) }", w=weight, b=random(128))


def save_external(proto, folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location=location, size_threshold=0)
    return folder / "model.onnx"


def test_digest_ignores_storage_and_shapes(tmp_path):
    onnx.save(linear(), tmp_path / "inline.onnx")
    listed = linear()
    listed.graph.initializer[0].CopyFrom(onnx.helper.make_tensor("w", 1, WEIGHT.shape, WEIGHT.ravel()))
    sources = [linear(), listed, str(tmp_path / "inline.onnx"), save_external(linear(), tmp_path)]
    digests = {read_model(source, shapes).source_digest for source in sources for shapes in (None, {"x": (2, 256)})}
    assert len(digests) == 1


def test_digest_sees_weights_and_graph():
    other_op = linear()
    other_op.graph.node[1].op_type = "Sub"
    assert len({read_model(proto).source_digest for proto in (linear(), linear(WEIGHT + 1), other_op)}) == 3


def test_size_counts_external_data(tmp_path):
    path = save_external(linear(), tmp_path)
    assert read_model(path).source_bytes == sum(file.stat().st_size for file in tmp_path.iterdir())
    assert read_model(linear()).source_bytes == linear().ByteSize()


def test_external_weights_stay_on_disk_even_when_transposed(tmp_path):
    weight = random(2048, 2048)
    text = "(float[1, 2048] x) => (float[1, 2048] y) { t = Transpose(v) p = MatMul(x, t) y = MatMul(p, w) }"
    path = save_external(build(text, v=weight + 1, w=weight), tmp_path)
    read_model(path)  # Leave imports out of the measure.
    gc.collect()
    tracemalloc.start()
    graph = read_model(path).model.graph
    mapped = graph.initializers["w"].const_value.numpy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 2
    assert ops(graph) == ["MatMul", "MatMul"]
    np.testing.assert_array_equal(mapped, weight)
    np.testing.assert_array_equal(graph.initializers["t"].const_value.numpy(), weight.T + 1)


def test_links_of_a_download_cache_work(tmp_path):
    save_external(linear(), tmp_path / "blobs")
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    for name, blob in (("model.onnx", "aa"), ("weights.bin", "bb")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
    assert read_model(snapshot / "model.onnx").source_digest == read_model(linear()).source_digest


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    path = save_external(linear(), tmp_path / "model")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "weights.bin").symlink_to(outside)
    proto = onnx.load(path, load_external_data=False)
    location = {"relative": "../weights.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    proto.graph.initializer[0].external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(Error, match="outside the model's folder"):
        read_model(path)


def test_faults_of_external_data(tmp_path):
    path, data = save_external(linear(), tmp_path), tmp_path / "weights.bin"
    with pytest.raises(Error, match="Pass the model's path"):
        read_model(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(Error, match=r"model.onnx: .*'weights.bin' is truncated"):
        read_model(path)
    data.unlink()
    with pytest.raises(Error, match=r"'weights.bin' is missing"):
        read_model(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(content, message, id=message)
        for content, message in [
            (b"", "empty"),
            (linear().SerializeToString()[:999], "truncated"),
            (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
            (b"PK\x03\x04 archive", "torch.onnx.export"),
            (b"\x80\x02}q\x00.", "pickle"),
            (b'\x08\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
            (b"<!DOCTYPE html>", "web page"),
            (b"some notes\n", "not an ONNX file"),
            (b"\x08\x07", "no graph"),
        ]
    ],
)
def test_files_that_are_no_model(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(Error, match=f"m.onnx: .*{message}"):
        read_model(tmp_path / "m.onnx")


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(Error, match="no such file"):
        read_model(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").touch()
    with pytest.raises(Error, match=r"folder.*m\.onnx"):
        read_model(tmp_path)


def test_tensor_with_too_little_data():
    proto = linear()
    proto.graph.initializer[0].raw_data = b"1234"
    with pytest.raises(Error, match="'w' does not fit"):
        read_model(proto)


def test_packed_weights():
    proto = build("(float[3] x) => (float[3] y) { d = DequantizeLinear(w, s) y = Add(x, d) }", 21, s=0.5)
    proto.graph.initializer.append(onnx.helper.make_tensor("w", onnx.TensorProto.INT4, [3], [-8, 1, 7]))
    assert clean(proto).initializers["w"].const_value.numpy().tolist() == [-8, 1, 7]


def test_any_damaged_byte_gives_a_model_or_an_error(tmp_path, capfd):
    text = """(float[n, 2, 4] x) => (float[n, 8] y) {
        c = Conv<auto_pad = "SAME_UPPER", strides = [1]>(x, w) s = Softmax<axis = 1>(c) y = Reshape(s, t) }"""
    data = build(text, 11, w=random(2, 2, 1), t=[0, -1]).SerializeToString()
    for index in range(len(data)):
        for flip in (0x01, 0x80):
            (tmp_path / "m.onnx").write_bytes(data[:index] + bytes([data[index] ^ flip]) + data[index + 1 :])
            try:
                read_model(tmp_path / "m.onnx")
            except Error as error:
                assert "\n" not in str(error)
    assert capfd.readouterr() == ("", "")
