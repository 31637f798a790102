import asyncio

import nbformat
from nbclient import NotebookClient

from tests.examples.conftest import EXAMPLES

# Appended to the notebook: its first and its redefined model, trained again without abreast.
ONE_DEVICE = """
for old_or_new in (first_class, Net):
    torch.manual_seed(0)
    train(old_or_new())
"""
SPLIT_CALLS = "print(sum(call['split_calls'] for call in abreast.report(model).to_dict()['calls']))"


def printed(cell):
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


def test_the_notebook_trains_two_versions_of_a_class_in_a_real_kernel(monkeypatch, tmp_path):
    monkeypatch.setenv("ABREAST_DEVICES", "cpu*2")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    first, second = (cell for cell in notebook.cells if "abreast.parallelize(" in cell.source)
    (report,) = (cell for cell in notebook.cells if cell.source == "abreast.report(model)")
    first.source += f"\nfirst_class = Net\n{SPLIT_CALLS}"
    second.source += f"\n{SPLIT_CALLS}"
    float64 = nbformat.v4.new_code_cell("import torch; torch.set_default_dtype(torch.float64)")
    one_device = nbformat.v4.new_code_cell(ONE_DEVICE)
    notebook.cells = [float64, *notebook.cells, one_device]

    client = NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}})
    asyncio.run(client.async_execute())  # `execute` would leave its event loop open.

    *first_losses, first_splits = printed(first).splitlines()
    *second_losses, second_splits = printed(second).splitlines()
    assert first_losses + second_losses == printed(one_device).splitlines()
    assert int(first_splits) == int(second_splits) == 3 * 15  # Epochs times batches.
    assert "Net" in report.outputs[0].data["text/html"]
