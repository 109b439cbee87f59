"""Files of labels and sentences, as people type them and as spreadsheets save them."""

import pytest

from pyqpipe import Error
from pyqpipe.samples.label_files import read_by_name, read_in_order
from pyqpipe.samples.rows import class_number
from pyqpipe.samples.sentence_files import read_sentences

IMAGES = ["cat.png", "größe 1.png", "sub/dog.png"]
LABELS = "file,label\ncat.png,2\ngröße 1.png,0\nsub/dog.png,12\n"
SENTENCES = 'text,label\n"good, ""really""",1\ngröße,0\n'

# What happens to any table.
TABLES = {
    "windows": lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "old mac": lambda text: text.replace("\n", "\r").replace("ö", "o\u0308"),
    "title": lambda text: "Label,\n,\n# exported; today\n" + text,
    "sep": lambda text: "sep=,\n" + text,
    "fence": lambda text: f"```csv\n{text}```\n",
    "gaps": lambda text: "\n" + text.replace("\n", "\n \n,\n"),
    "trailing": lambda text: text.replace("\n", ",\n"),
    "spaces": lambda text: " " + text.replace("\n", " \n ").replace(",l", " , L").replace(",0", " , 0"),
    "units": lambda text: text.replace("\n", "\n,-\n", 1),
    "joined": lambda text: text.replace("\ngr", f"\n\ufeff{text.split()[0]}\ngr"),
    "total": lambda text: text + ("Total,14" if "cat" in text else "Total,1"),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def by_name(tmp_path, content, images=IMAGES):
    (folder := tmp_path / "photos").mkdir()
    notices = []
    labels = read_by_name(write(folder / "labels.csv", content), [folder / name for name in images], notices)
    return labels, " ".join(notices)


def sentences(path, content):
    notices = []
    return [(*texts, label) for _, texts, label in read_sentences(write(path, content), notices)], " ".join(notices)


@pytest.mark.parametrize("change", TABLES.values(), ids=TABLES)
def test_a_table_reads_as_the_clean_one(tmp_path, change):
    assert by_name(tmp_path, change(LABELS))[0] == [2, 0, 12]
    assert sentences(tmp_path / "a.csv", change(SENTENCES))[0] == [('good, "really"', 1), ("größe", 0)]


@pytest.mark.parametrize(
    "text",
    [
        'label, file\n2, cat.png\n0, "größe 1.png"\n12, sub/dog.png',
        "2, cat.png\n0, größe 1.png\n12, sub/dog.png",
        "cat.png 2\ngröße 1.png 0\nsub/dog.png 12",
        "File Name;Class\n./CAT.PNG;2,0\ngröße\xa01.png;0.0\nsub\\dog.png;1.2E+01",
        "\tpath\tlabel\n0\tC:\\data\\photos\\cat.png\t2\n1\tphotos/größe 1.png\t0\n2\t/photos/sub/dog.png\t12",
        "picture,label,remark\ncat,2,\ngröße 1.png,0,a\ndog.png,12,b\ndog.png,12,again",
    ],
)
def test_labels_find_their_images(tmp_path, text):
    assert by_name(tmp_path, text) == ([2, 0, 12], "")


@pytest.mark.parametrize(
    ("text", "images", "cause"),
    [
        (LABELS.replace("12", "dog"), IMAGES, "line 4 gives 'sub/dog.png' the label 'dog'"),
        (LABELS + "cat.png,3", IMAGES, "lines 2 and 5 give 'cat.png' different labels"),
        (LABELS, [*IMAGES, "new.png"], "no row's file is 'new.png'"),
        ("file,label\n1.png,0", ["a/1.png", "b/1.png"], "no row's file is 'a/1.png'"),
        ("file,label\ntrain/1.png,0", ["1.png"], "no row's file is '1.png'"),
        ("file,label\na.png,0", ["A.png", "a.png"], "no row's file is 'A.png'"),
        ("file,width\n1.png,640", ["1.png"], "no column `label`"),
    ],
)
def test_labels_are_never_guessed(tmp_path, text, images, cause):
    labels, notices = by_name(tmp_path, text, images)
    assert labels is None and cause in notices


@pytest.mark.parametrize(
    "content",
    [
        "2\r\n0\r\n12".encode("utf-16"),
        "# saved by NumPy\n2.000000000000000000e+00\n0.000000000000000000e+00\n1.200000000000000000e+01\n",
        "[2, 0, 12]",
        "2 0 12\n",
        'Label\n"2",\n\n0,\n12,',
        ",label\n0,2\n1,0\n2,12\n",
    ],
)
def test_labels_in_order(tmp_path, content):
    assert read_in_order(write(tmp_path / "labels.txt", content)) == [2, 0, 12]


@pytest.mark.parametrize(
    ("content", "message"),
    [("1\ncat\n", "line 2: 'cat' is no integer"), ("0,2\n1,3", "line 1: '0,2'"), (LABELS, "its order may not be")],
)
def test_unclear_labels_in_order(tmp_path, content, message):
    with pytest.raises(Error, match=message):
        read_in_order(write(tmp_path / "labels.txt", content))


def test_class_numbers():
    texts = [" +3", "\u22121", "\uff12", 7.0, "1,000", "2.5", "nan", "1e99", "", None]
    assert list(map(class_number, texts)) == [3, -1, 2, 7, *[None] * 6]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "text\ngood, really; yes\ntext", [("good, really; yes", None), ("text", None)]),
        ("a.csv", 'Text;Label\r\n"a, b;";1.0\r\n;\r\n', [("a, b;", 1)]),
        ("a.csv", "Text,Text Pair\na,b", [("a", "b", None)]),
        ("a.tsv", 'text\tlabel\n"a ""b""\nc"\t1', [('a "b"\nc', 1)]),
        ("a.tsv", 'text\tlabel\n"a\t1\nb "c"\t0', [('"a', 1), ('b "c"', 0)]),
        ("a.tsv", "text,label\na,1", [("a", 1)]),
        ("a.txt", "text\tlabel\na\t1".encode("utf-16"), [("a", 1)]),
        ("a.txt", "text\na\tb", [("text", None), ("a\tb", None)]),
        ("a.jsonl", '// note\n{"Text": " a,} ", "label": "1",}', [("a,}", 1)]),
        ("a.json", '[\n {\n  "text": "a"\n },\n "b"\n]', [("a", None), ("b", None)]),
    ],
)
def test_sentences(tmp_path, name, text, expected):
    assert sentences(tmp_path / name, text) == (expected, "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("label,text\n1,good, really", "line 2, has more cells than the header"),
        ('text,label\na,1\n"b,0\nc,1', "line 3, opens a quote"),
        ("text,label,text\na,1,b", "two columns `text`"),
        (b"text\na\ngr\xf6\xdfe", "not UTF-8 text, at line 3"),
        ("text\n" + "a" * 200_000, "line 2, cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_unclear_sentences(tmp_path, content, message):
    with pytest.raises(Error, match=message):
        sentences(tmp_path / "a.csv", content)


def test_what_is_skipped_is_said(tmp_path):
    _, notices = sentences(tmp_path / "a.csv", "Reviews\ntext,label\n,-\na,1\nb,n/a\n,1\nTotal,2")
    for words in "above the header", "line 3, which has neither", "line 5 has 'n/a'", "empty text", "the total":
        assert words in notices
