"""The CPU's benchmark runs, at a tiny size and without its peers. No time is asserted."""

import pytest
import torch

from benchmarks.cpu import layers, timing


@pytest.mark.thorough
@pytest.mark.inductor
def test_layers_print_a_row_for_each_scheme(monkeypatch, capsys):
    monkeypatch.setattr(layers, "_WEIGHTS", 1)
    monkeypatch.setattr(layers, "bandwidth", lambda: 1e10)
    with torch.no_grad():
        layers.run(["int8"], sizes=[64], token_counts=[1])
    heading, _, fp32, int8 = capsys.readouterr().out.splitlines()[-4:]
    assert heading == "| 64 × 64 | M = 1 | GB/s (share) |"
    assert fp32.startswith("| fp32 |") and "µs" in fp32
    assert int8.startswith("| int8 |") and "×" in int8


def test_a_peer_that_is_missing_or_unwanted_is_not_made(monkeypatch):
    monkeypatch.setitem(timing._PACKAGES, "llama.cpp", "no_such_package")
    makers = dict.fromkeys(["fp32", "llama.cpp Q8_0", "`int8`", "`rowwise`"], object)
    assert list(timing.make_wanted(makers, "llama|int8")) == ["fp32", "`int8`"]
