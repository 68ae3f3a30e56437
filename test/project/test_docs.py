"""The manual's Python examples run, and its links lead somewhere.

The blocks of a page run in order, in one namespace. A block after `<!-- fragment -->` is only parsed. Blocks
that import PyTorch run with `-m pytorch`. The tutorial has tests of its own.
"""

import re
from pathlib import Path

import numpy as np
import onnx
import pyopencl as cl
import pytest
from support.classifier import classifier

import texelc
from texelc.runtime.opencl import devices

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
BLOCK = re.compile(r"^(<!-- fragment -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def pages_with_examples():
    for name, page in PAGES.items():
        needs_torch = {"import torch" in block[2] for block in BLOCK.finditer(page.read_text())}
        for with_torch in sorted(needs_torch) if name != "tutorial.md" else ():
            yield pytest.param(name, with_torch, marks=[pytest.mark.pytorch] * with_torch)


@pytest.mark.parametrize(("name", "with_torch"), list(pages_with_examples()))
def test_the_examples_run(name, with_torch, device, tmp_path, monkeypatch):
    if with_torch:
        pytest.importorskip("torch")
    text, queue = PAGES[name].read_text(), devices.select(device)
    monkeypatch.chdir(tmp_path)
    for file in re.findall(r'"([\w.-]+\.onnx)"', text):
        onnx.save(classifier(), file)
    names = {"np": np, "texelc": texelc, "cl": cl, "queue": queue, "context": queue.context}
    names |= {"frame": np.ones((1, 3, 224, 224), np.float32), "filled": cl.enqueue_marker(queue)}
    for block in BLOCK.finditer(text):
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], PAGES[name], "exec")
        if not block[1] and (with_torch or "import torch" not in block[2]):
            exec(code, names)
    queue.finish()


@pytest.mark.parametrize("name", PAGES)
def test_links_to_files_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []
