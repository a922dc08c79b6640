import gc
import json
import re
import sys
import weakref
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import fp8_fx
from fp8_fx.model.records import Layer as Record
from fp8_fx.reporting.table import fold
from tests.helpers import Layer, compiled, mlp
from tests.models import tiny


class Page(HTMLParser):
    """The tags of a report, and its text."""

    def __init__(self, report):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.source = report._repr_html_()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data

    def calls(self, side):
        """The functions on the marked lines of one side of the diff."""
        hunks = re.findall(f'<div class="code {side}">(.*)', self.source)
        return re.findall("<b>(.*?)</b>", "".join(hunks))

    def boxes(self, side):
        return re.findall(f'(?s)<g class="{side}".*?<text[^>]*>([\\w.]+)', self.source)


@pytest.fixture(scope="module")
def llama():
    return fp8_fx.explain(tiny.llama(), {"*.o_proj": "weight_only"})(tiny.tokens())


def test_the_page_answers_what_was_rewritten_and_why_not(llama):
    page = Page(llama)
    for expected in [
        "14layers quantized to rowwise and weight_only",
        "1left alone",
        "91%of matrix weights quantized",
        "245.8 kB → 65.02 kB",
        "0graph breaks",
        f"{llama.output_error.kl:.3g}output KL",
        "model.layers.{0-1}.self_attn.o_proj264 × 64\nweight_only\n*.o_projresidualcpu",
        "Output heads lose too much accuracy when quantized. To quantize it",
        "Speed-ups are predicted only on a GPU",
        "model.layers.0 is the first of 2 such blocks",
    ]:
        assert expected in page.text
    assert page.source.count("<circle") == 14
    assert not {"script", "link", "img", "iframe"} & page.tags
    assert not re.search(r"https?:|url\(|@import", page.source)


def test_the_diff_and_the_picture_mark_what_was_rewritten(llama):
    pytest.importorskip("pygraphviz")
    page = Page(llama.narrow("model.layers.1.mlp"))
    removed = ["linear", "silu", "linear", "mul", "linear"]
    assert page.calls("before") == page.boxes("before") == removed
    assert page.calls("after") == ["fp8_fx.linear", "getitem"] * 2
    assert page.boxes("after") == ["fp8_fx.linear"] * 2
    assert "[gate_proj.weight.codes, up_proj.weight.codes]" in page.text
    assert "self_attn" not in page.text and "layers.0" not in page.text


def test_without_the_layout_library_the_rest_renders(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    page = Page(llama)
    assert "install pygraphviz" in page.text and not page.boxes("after")
    assert page.calls("after").count("fp8_fx.linear") == 4


@pytest.mark.parametrize(
    "step, removed, added",
    [
        ("linears", ["linear"] * 3, ["fp8_fx.linear", "getitem"] * 3),
        ("activation", ["fp8_fx.linear", "silu"], ["fp8_fx.linear"]),
        ("siblings", [], []),
        ("quantization", [], []),
    ],
)
def test_one_pass(llama, step, removed, added):
    page = Page(llama.narrow(step=step).narrow("model.layers.0.mlp"))
    assert (page.calls("before"), page.calls("after")) == (removed, added)
    assert ("Nothing changed" in page.text) == (not removed)


def test_narrowing_to_nothing_names_the_nearest(llama):
    with pytest.raises(ValueError, match=r"Nearest: 'model\.layers'"):
        llama.narrow("model.layer")
    with pytest.raises(ValueError, match="Nearest: 'gate'"):
        llama.narrow(step="gates")


@torch.no_grad()
def test_a_graph_that_blocks_share_is_found_from_each():
    blocks = [Layer(lambda m, x: m.inner(x).relu(), inner=nn.Linear(8, 8)) for _ in range(3)]
    model = nn.Sequential(*blocks)
    for block in blocks:
        block.compile(backend="fp8_fx")
    model(torch.randn(2, 8))
    page = Page(fp8_fx.report(model).narrow("2"))
    assert page.calls("before") == ["linear", "relu"]
    assert "2.inner" in page.text and "0.inner" not in page.text


def test_names_and_source_lines_stay_text():
    name = """<img src=x onerror="alert('1')">&lt;</style>"""

    def forward(m, x):
        x = m.parts[name](x)
        print("<script>")
        return x

    model = Layer(forward, parts=nn.ModuleDict({name: nn.Linear(8, 8)}))
    report = fp8_fx.explain(model, {f"parts.{name}": "rowwise"})(torch.randn(2, 8))
    for page in map(Page, (report, report.narrow(f"parts.{name}"))):
        assert not {"img", "script"} & page.tags and "onerror" not in page.attributes
        assert f"parts.{name}" in page.text and 'print("<script>")' in page.text
        assert page.calls("before") == ["linear"]


def test_saving_and_plain_data(llama, tmp_path):
    llama.save(tmp_path / "report.html")
    assert llama._repr_html_() in (tmp_path / "report.html").read_text(encoding="utf-8")
    with pytest.raises(ValueError, match="to_dict"):
        llama.save(tmp_path / "report.json")
    data = llama.to_dict()
    assert json.loads(json.dumps(data)) == data
    layer = data["layers"]["model.layers.1.mlp.gate_proj"]
    assert (layer["shape"], layer["fused"]) == ([96, 64], ["silu", "gate", "rms_prenorm"])
    assert layer["snr"] == llama.layers[layer["name"]].snr
    assert data["totals"]["rewritten"] == 14 and "fp8_fx" in data["graphs"][0]["after"]


@pytest.mark.parametrize("explained", [False, True])
def test_a_report_keeps_no_weight_alive(explained):
    model, x = mlp(8, 8, 8), torch.randn(2, 8)
    weight = weakref.ref(model[0].weight.untyped_storage())
    if explained:
        report = fp8_fx.explain(model)(x)
    else:
        compiled(model)(x)
        report = fp8_fx.report(model)
    del model
    gc.collect()
    assert weight() is None
    assert Page(report.narrow(step="linears")).calls("before") == ["linear"] * 2


def records(names):
    cpu = torch.device("cpu")
    return [Record(name, (4, 8, 8), cpu, 512, 288, "rowwise", snr=30.0) for name in names]


def test_folded_names_mean_just_what_they_say():
    names = [f"layers.{i}.experts.{j}.up" for i in range(80) for j in range(25)]
    assert [row.name for row in fold(records(names))] == ["layers.{0-79}.experts.{0-24}.up"]
    names.remove("layers.5.experts.3.up")
    assert [(row.name, len(row.layers)) for row in fold(records(names))] == [
        ("layers.{0-4,6-79}.experts.{0-24}.up", 1975),
        ("layers.5.experts.{0-2,4-24}.up", 24),
    ]
    page = Page(fp8_fx.Report({each.name: each for each in records(names)}, [], []))
    assert page.source.count("<tr>") == 3 and "4 × 8 × 8" in page.text


def test_a_long_graph_is_cut_and_says_so(monkeypatch):
    monkeypatch.setattr("fp8_fx.reporting.excerpts._MOST_LINES", 3)
    page = Page(fp8_fx.explain(mlp(*[8] * 6))(torch.randn(2, 8)))
    assert page.calls("before").count("linear") == page.calls("after").count("fp8_fx.linear") == 3
    assert "2 more lines are not shown" in page.text


def test_an_empty_report_renders():
    report = fp8_fx.report(nn.ReLU())
    assert "0layers quantized" in Page(report).text and "Layers: 0 quantized," in str(report)
