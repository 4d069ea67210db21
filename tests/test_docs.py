import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import read_everywhere

from oddsmith import EngineArgs, SamplingParams

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(language):
    found = {page.name: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
    return [pytest.param("\n".join(code), id=page) for page, code in found.items() if code]


def output_of(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "RAY_ADDRESS": "local"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.real
@pytest.mark.parametrize("code", blocks("python"))
def test_python_blocks_run(code, tmp_path):
    assert output_of([sys.executable, "-c", code], tmp_path).strip()


@pytest.mark.real
@pytest.mark.parametrize("code", [block for block in blocks("sh") if block.values[0].startswith("model=")])
def test_shell_blocks_run(code, tmp_path):
    assert output_of(["bash", "-ec", code], tmp_path).strip() or list(tmp_path.iterdir())


@pytest.mark.real
def test_examples(tmp_path):
    kept = output_of([sys.executable, ROOT / "examples/filter_by_perplexity.py", "kept"], tmp_path)
    lines = (ROOT / "examples/texts.txt").read_text().splitlines()
    assert [line in kept for line in lines] == [True, True, False, True, False, True]
    output_of([sys.executable, ROOT / "examples/teacher_logprobs.py", "teacher"], tmp_path)
    for row in read_everywhere(tmp_path / "teacher"):
        assert np.shape(row["top_ids"]) == (len(row["positions"]), 50)
        np.testing.assert_allclose(np.exp(row["top_logprobs"]).sum(1) + row["tail_probability"], 1, atol=1e-5)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / (file or page.name)).resolve()
            headings = re.findall(r"^#+ (.*)", target.read_text(errors="ignore"), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)], (
                page,
                file,
            )


def test_every_option_is_documented():
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    assert {field.name for cls in (EngineArgs, SamplingParams) for field in dataclasses.fields(cls)} - words == set()
