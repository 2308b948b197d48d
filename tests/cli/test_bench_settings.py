"""`bench` gives llama.cpp its faster attention setting in each row. Nothing here is timed."""

import json

import pytest
import tiny

from forerun import LLM
from forerun.cli import bench_speed
from forerun.cli.main import main
from forerun.evaluation import llama_cpp, speed
from forerun.evaluation.contenders import LlamaCppPeer

ON, OFF = "flash attention on", "flash attention off"


class Scripted:
    """This contender says that its work took the given seconds. Its start script is a number."""

    description, has_our_formats = "scripted", True

    def __init__(self, prefill, step, start):
        self._prefill, self._step, self.start_script = prefill, step, str(start)

    def prefill(self, tokens):
        return self._prefill

    def decode(self, prompts, steps):
        return self._step * steps


def test_each_row_has_the_faster_setting(llama, tmp_path, monkeypatch, capsys):
    peers = {ON: Scripted(prefill=2, step=5, start=4), OFF: Scripted(prefill=3, step=2, start=3)}
    monkeypatch.setattr(llama_cpp, "library", lambda: None)
    monkeypatch.setattr(llama_cpp, "exported", lambda llm, path: path)
    monkeypatch.setattr(LlamaCppPeer, "in_each_setting", lambda path, threads: peers)
    monkeypatch.setattr(bench_speed, "Forerun", lambda llm, arguments: Scripted(1, 1, 1))
    monkeypatch.setattr(speed, "start", lambda script: (float(script), 1 << 20))
    words = ["bench", llama, "--peer", "llama.cpp", "--measure", "decode,prefill,start"]
    words += ["--rounds", 2, "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"]
    assert main(list(map(str, words))) == 0

    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["format_version"], list(report["engines"])) == (1, ["forerun", "llama.cpp"])
    rows = [line for line in capsys.readouterr().out.splitlines() if "times as fast" in line]
    expected = [("decode", OFF, 2, ON, 5), ("prefill", ON, 2, OFF, 3), ("start", OFF, 3, ON, 4)]
    for row, (work, faster, ratio, slower, slower_ratio) in zip(rows, expected, strict=True):
        assert f"is {ratio:.2f} " in row and faster in row
        assert list(report["figures"][work]) == ["forerun", "llama.cpp"]
        assert report["figures"][work]["llama.cpp"]["ratio"]["median"] == ratio
        settings = report["llama_cpp_settings"][work]
        assert settings["used"] == faster
        assert settings["figures"][slower]["ratio"]["median"] == slower_ratio
    chart = (tmp_path / "out.svg").read_text()
    assert "<!-- 2.00 -->" in chart and "<!-- 5.00 -->" not in chart


def test_the_setting_reaches_llama_cpp(tmp_path, monkeypatch):
    api = pytest.importorskip("llama_cpp")
    llm = LLM(tiny.make_checkpoint(tmp_path, **tiny.ROUND_SIZES), quantization="q4_0")
    peers = LlamaCppPeer.in_each_setting(llama_cpp.exported(llm, tmp_path / "model.gguf"), 1)
    make_context, asked = api.llama_init_from_model, []

    def recording(model, params):
        asked.append(api.llama_flash_attn_type_name(params.flash_attn_type))
        return make_context(model, params)

    monkeypatch.setattr(api, "llama_init_from_model", recording)
    for setting in (ON, OFF):
        peers[setting].decode([[1, 2, 3]], 1)
    assert asked == [b"enabled", b"disabled"]
