"""A command replaces its own earlier output, and no other file."""

import pytest

from forerun.evaluation import charts

BENCH = "--rounds", 1, "--max-tokens", 2, "--measure", "decode"


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        (["bench", *BENCH], "--json", "out"),
        (["generate", "a", "--max-tokens", 2], "--profile", "out"),
        (["generate", "a", "--max-tokens", 2], "--dump-plan", "out/plan-1-rows.json"),
    ],
)
def test_only_an_earlier_output_is_replaced(forerun, llama, tmp_path, command, flag, name):
    words = command[0], llama, *command[1:], flag, tmp_path / "out"
    assert [forerun(*words).status for _ in range(2)] == [0, 0]
    (tmp_path / name).write_text('{"mine": 1}')
    assert "is not replaced" in forerun(*words).err
    assert (tmp_path / name).read_text() == '{"mine": 1}'


@pytest.mark.parametrize("kind", charts.KINDS)
def test_only_an_earlier_chart_is_replaced(tmp_path, kind):
    charts.draw_ratios(path := tmp_path / f"a.{kind}", "title", "label", {"a": (1, 0.5, 2)})
    charts.check_target(path)
    path.write_text("a photo")
    with pytest.raises(ValueError, match="is not replaced"):
        charts.check_target(path)
