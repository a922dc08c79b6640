"""Every public name has a docstring whose example runs, and a row on the API page."""

import doctest
import inspect
import re

import pytest
import torch
from torch import nn

import fp8_fx
from tests.helpers import ROOT

NAMES = [*fp8_fx.__all__, "FP8FxConfig"]
RESULTS = ["Report", "Comparison"]  # Users get these, and do not build them.
PUBLIC = {name: getattr(fp8_fx, name) for name in NAMES} | {
    f"{result}.{name}": method
    for result in RESULTS
    for name, method in inspect.getmembers(getattr(fp8_fx, result), inspect.isfunction)
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"fp8_fx": fp8_fx, "torch": torch, "nn": nn}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, scope, name, None, 0)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", PUBLIC)
def test_the_docstring_has_each_argument_and_the_result(name):
    text, signature = PUBLIC[name].__doc__, inspect.signature(PUBLIC[name])
    for parameter in signature.parameters:
        is_private = parameter == "self" or parameter.startswith("_")
        assert is_private or re.search(rf"^ +\**{parameter}: ", text, re.MULTILINE), parameter
    returns = inspect.isfunction(PUBLIC[name]) and signature.return_annotation is not None
    assert ("Returns:" in text) == returns


def call_of(name):
    """Such as `quantize_(model, recipe=None, *, method=None)`."""
    parameters = inspect.signature(PUBLIC[name]).parameters.values()
    bare = [x.replace(annotation=x.empty) for x in parameters if x.name != "self"]
    return name if name in RESULTS else f"{name}{inspect.Signature(bare)}"


def test_the_api_page_lists_each_name_with_its_arguments():
    page = (ROOT / "docs/api.md").read_text("utf-8").partition("## Options")[0]
    assert sorted(re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)) == sorted(map(call_of, PUBLIC))
