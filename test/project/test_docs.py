"""The manual's Python examples run, and its links lead somewhere.

The blocks of a page run in order, in one namespace. A block after `<!-- fragment -->` is only parsed.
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


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if BLOCK.search(page.read_text())])
def test_the_examples_run(name, device, tmp_path, monkeypatch):
    text, queue = PAGES[name].read_text(), devices.select(device)
    monkeypatch.chdir(tmp_path)
    for file in re.findall(r'"([\w.-]+\.onnx)"', text):
        onnx.save(classifier(), file)
    names = {"np": np, "texelc": texelc, "cl": cl, "queue": queue, "context": queue.context}
    names |= {"frame": np.ones((1, 3, 224, 224), np.float32), "filled": cl.enqueue_marker(queue)}
    for block in BLOCK.finditer(text):
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], PAGES[name], "exec")
        if not block[1]:
            exec(code, names)
    queue.finish()


@pytest.mark.parametrize("name", PAGES)
def test_links_to_files_lead_somewhere(name):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[name].read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", prose)
    assert [link for link in links if not (PAGES[name].parent / link).exists()] == []
