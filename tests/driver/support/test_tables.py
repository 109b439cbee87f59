from pyqpipe.support.tables import aligned


def test_names_stay_text_on_one_line(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("TERM", "dumb")
    rows = [["[bold]a[/] :smile:", "1", "long " * 900 + "end"], ["two\nlines\x1b[31m", "200", ""], ["模型", "", "b"]]
    assert aligned(rows, right=[1]) == [
        "[bold]a[/] :smile:    1  " + "long " * 900 + "end",
        "two\\nlines\\x1b[31m  200",
        "模型" + " " * 21 + "b",
    ]
    assert aligned([]) == []
