import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run_notebook(edit):
    """The outputs of the cells that `edit` makes of the notebook's."""
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))
    notebook = nbformat.read(ROOT / "examples" / "tuning.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells = edit(notebook.cells, nbformat.v4.new_code_cell)
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": ROOT}}).execute()
    return [each for cell in notebook.cells for each in cell.get("outputs", [])]


@pytest.mark.thorough
@pytest.mark.pretrained
def test_the_notebook_runs_and_its_tuning_helps():
    outputs = run_notebook(lambda cells, _: [x for x in cells if not x.metadata.get("tags")])
    pages = [each.get("data", {}).get("text/html", "") for each in outputs]
    whole, narrowed = (page for page in pages if "fp8-fx" in page)
    assert whole.count("<circle") == 24 and "gelu_tanh" in narrowed
    printed = "".join(each.get("text", "") for each in outputs)
    plain, tuned = map(float, re.search(r"(\d\.\d+) plain, (\d\.\d+) tuned", printed).groups())
    assert 0 < tuned < plain and any("KL of a row" in page for page in pages)
    assert "the loaded and the tuned model: 0.0\n" in printed


@pytest.mark.pretrained
@pytest.mark.accuracy
def test_the_notebook_draws_an_error_that_falls_with_size():
    outputs = run_notebook(lambda cells, code: [*cells, code("print(*errors)")])
    assert any("image/png" in each.get("data", {}) for each in outputs)
    errors = [
        float(each) for each in [x for x in outputs if x.get("name") == "stdout"][-1].text.split()
    ]
    assert errors[0] > errors[2] > errors[4] > 0
