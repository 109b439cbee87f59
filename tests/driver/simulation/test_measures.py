"""The tasks' own measures, on outputs whose errors are known."""

import numpy as np
import pytest

import pyqpipe
from models import Net
from pyqpipe.samples import Batch
from pyqpipe.session.signature import Signature, TensorSpec
from pyqpipe.simulation.measures import tallies_for
from pyqpipe.simulation.tasks import edit_distance

PLAIN = Signature((TensorSpec("x", "float32", (1, 4)),), ())


def figure(metric, actual, expected, labels=None, signature=PLAIN, inputs=None):
    batch = Batch(inputs or {}, len(next(iter(expected.values()))), labels)
    [tally] = tallies_for(metric, signature, expected, batch)
    tally.add(actual, expected, batch)
    return tally.figure()


def frames(text):
    """`_` is the blank."""
    return {"y": np.eye(8, dtype=np.float32)[["_ abcdef".index(each) for each in text]][None]}


@pytest.mark.parametrize(("first", "second", "edits"), [("kitten", "sitting", 3), ("", "ab", 2), ("abc", "c", 2)])
def test_edit_distance(first, second, edits):
    assert edit_distance(first, second) == edit_distance(second, first) == edits


def test_transcripts_are_compared_after_decoding():
    expected, actual = frames("_aa_b _c _d_d e_ f__"), frames("a__bb _c _ddd e_ f__")  # "ab c dd e f", and one d lost
    assert figure(None, actual, expected).value == pytest.approx(100 / 11)
    assert figure("words", actual, expected).value == pytest.approx(20)
    truth = np.array([[2, 3, 1, 4, 1, 5, 1, 6, 1, 7, -1]])
    labelled = figure("characters", actual, expected, truth)
    assert (labelled.value, labelled.float_value, labelled.loss) == pytest.approx((0, 10, -10))
    assert figure("characters", expected, expected).most_loss == pytest.approx(100 * 3 / 11, 0.01)


def test_boxes_match_by_class_and_overlap():
    boxes = np.float32([[[0.2, 0.2, 0.1, 0.1], [0.5, 0.5, 0.2, 0.2], [0.8, 0.8, 0.2, 0.1], *[[0.5, 0.5, 1, 1]] * 3]])
    expected = {"logits": 9 * np.eye(3, dtype=np.float32)[None, [0, 1, 1, 2, 2, 2]], "boxes": boxes}
    assert figure(None, {name: each[:, ::-1] for name, each in expected.items()}, expected).value == 100
    moved = boxes + np.float32([0.05, 0, 0, 0])  # the overlaps are 1/3, 3/5 and 3/5
    assert figure(None, {**expected, "boxes": moved}, expected).value == pytest.approx(200 / 3)
    lost = {"logits": 9 * np.eye(3, dtype=np.float32)[None, [0, 0, 2, 2, 2, 2]], "boxes": boxes}
    assert figure("boxes", lost, expected).value == pytest.approx(100 * 2 / 5)


def test_neighbours_go_by_cosine_and_leave_padding_out():
    rng = np.random.default_rng(0)
    tokens, mask = rng.standard_normal((100, 3, 32), np.float32), np.tile([1, 1, 0], (100, 1))
    ids = TensorSpec("ids", "int64", (1, 3), (0, 9))
    given = {"signature": Signature((ids, TensorSpec("mask", "int64", (1, 3))), ()), "inputs": {"mask": mask}}
    assert figure(None, {"y": tokens * np.float32([2, 2, -9])[:, None]}, {"y": tokens}, **given).value == 100
    assert figure(None, {"y": rng.permutation(tokens)}, {"y": tokens}, **given).value == pytest.approx(10, abs=4)


def test_validate_takes_a_users_function_or_a_name():
    net = Net()
    model = pyqpipe.load(
        net.model(y := net.MatMul(net.input("x", ["batch", 64]), net.weight(64, 40))), check_float=False
    )
    x = net.rng.standard_normal((24, 64), np.float32)
    compiled = pyqpipe.compile(pyqpipe.compress(model, pyqpipe.Recipe(weights={"bits": 2})))

    def spread(outputs, labels):
        return -np.abs(outputs[y][:, 0] - labels).mean()

    labels = np.rint(x @ model.program.store["c0"][:, 0] + 4).astype(int)
    report = pyqpipe.validate(compiled, model, x, labels=labels, metric=spread, min_snr=0, min_agreement=0)
    [own] = report.targets[0].compression.measures
    assert report.passed and own.value == pytest.approx(spread(pyqpipe.Session(compiled).run({"x": x}), labels))
    report = pyqpipe.validate(compiled, model, x, metric="neighbours", max_loss=5, min_snr=0, min_agreement=0)
    assert report.failed and "shared nearest neighbours: the loss is over 5" in str(report)
    for metric, words in ("boxes", "needs boxes as"), ("neighbors", "neighbours"):
        with pytest.raises(pyqpipe.Error, match=words):
            pyqpipe.validate(compiled, model, x, metric=metric)
