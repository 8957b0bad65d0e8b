"""Reading text from files and datasets, and tokenizing it."""

import json

import datasets
import pytest

from hf_state.tasks.text import END_OF_TEXT, encode, read_text, train_tokenizer

ROWS = ['Zoë said:\n"one, two"', "NA", "007"]


def read(source, split="train", max_characters=1000):
    return read_text(str(source), split=split, separator="|", max_characters=max_characters)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_text_file_as_windows_saves_it(tmp_path):
    path = tmp_path / "notes.TXT"
    path.write_bytes("Zoë\r\n\r\nend".encode("utf-8-sig"))
    assert read(path) == "Zoë\n\nend"
    assert read(path, max_characters=3) == "Zoë"


@pytest.mark.parametrize(
    ("name", "writer"),
    [("a [1].jsonl", "to_json"), ("a.CSV", "to_csv"), ("a.parquet", "to_parquet")],
)
def test_a_table_gives_its_text_column(tmp_path, name, writer):
    table = datasets.Dataset.from_dict({"id": range(5), "text": [*ROWS, "", None]})
    getattr(table, writer)(str(tmp_path / "written"))
    path = (tmp_path / "written").rename(tmp_path / name)
    assert read(path) == read(path, "test") == "|".join(ROWS) + "|"
    assert read(path, max_characters=2) == "Zo"


def test_a_dataset_gives_the_split_that_is_asked_for(tmp_path):
    write_rows(tmp_path / "train.jsonl", [{"text": "a"}, {"text": "b"}])
    write_rows(tmp_path / "test.jsonl", [{"text": "c"}])
    assert (read(tmp_path), read(tmp_path, "test")) == ("a|b|", "c|")
    with pytest.raises(ValueError, match=r"Cannot read .*validation"):
        read(tmp_path, "validation")


def test_a_hub_dataset_is_read_no_further_than_needed(monkeypatch):
    def load_dataset(path, name, split, streaming):
        while streaming:
            yield {"text": f"{path} {name} {split}"}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert read("me/wiki:raw-v1", max_characters=23) == "me/wiki raw-v1 train|me"
    assert read("me/wiki", "test", max_characters=18) == "me/wiki None test|"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Zoë".encode("utf-16"), "not UTF-8"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl", b'{"body": "a"}', "named `text`; there are body"),
        ("a.jsonl", b'{"text": [1]}', "strings, not list"),
        ("a.jsonl", b'{"text": ', "Cannot read"),
        ("a.parquet", b"words", "Cannot read"),
    ],
)
def test_an_unusable_file_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("source", ["typo.txt", "data/typo.txt", "nowhere/typo.txt"])
def test_a_mistyped_file_is_not_sought_on_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets, "load_dataset", None)
    (tmp_path / "data").mkdir()
    with pytest.raises(FileNotFoundError, match="There is no file or folder"):
        read(source)


def test_the_tokenizer_encodes_any_text_and_loses_nothing():
    tokenizer = train_tokenizer(f"the cat sat{END_OF_TEXT}" * 20, 300)
    assert not any("endof" in token for token in tokenizer.get_vocab().keys() - {END_OF_TEXT})
    text = f"the cat , 猫 \n\n\t{END_OF_TEXT}" * 8000
    ids = encode(text, tokenizer)
    assert tokenizer.decode(ids) == text
    assert (ids == tokenizer.eos_token_id).sum() == 8000
