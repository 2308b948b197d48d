import pytest

from forerun.evaluation.prompts import Sample, read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\nun café\n\ntwo \n"),
        ("a.JSONL", '{"Prompt": "un café"}\n\n"two"'),
        ("a.json", '[\n "un café",\n {"prompt": "two"}\n]\n'),
    ],
)
def test_however_it_is_saved(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_prompts(tmp_path / name) == [Sample("un café"), Sample("two")]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "has no prompts"),
        (b'"a"\n{"prompt": ', "line 2 is not valid JSON"),
        (b'"a"\n{"text": "b"}', "line 2 must be a string, or an object"),
        (b'"caf\xe9"', "not UTF-8"),
    ],
)
def test_a_fault_is_named(tmp_path, data, message):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / "a.jsonl")
