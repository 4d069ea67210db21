import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from jobs import read_everywhere

from oddsmith import EngineArgs, SamplingParams
from oddsmith.base.options import declared
from oddsmith.server.settings import Settings

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}


def blocks(language):
    found = {page.name: re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for page, text in PAGES.items()}
    slow = dict.fromkeys(("gpu.md", "lora.md", "ray.md", "training.md"), pytest.mark.slow)
    return [pytest.param("\n".join(code), id=page, marks=slow.get(page, ())) for page, code in found.items() if code]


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


def runnable(script, port):
    """A server runs in the background, on a free port, until the script ends. A failed request fails the script."""
    lines = ['curl() { command curl --silent --show-error --fail --noproxy "*" "$@"; }']
    for line in script.replace("scripts/oddsmith", "oddsmith").replace("8000", str(port)).splitlines():
        if line.startswith("oddsmith serve"):
            lines += [f"{line} >&2 &", "trap 'kill $!' EXIT"]
            lines.append(f"until curl http://127.0.0.1:{port}/health 2>/dev/null; do kill -0 $!; sleep 0.2; done")
        elif line != "scripts/test":  # That is what runs this test.
            lines.append(line)
    return "\n".join(lines)


@pytest.mark.real
@pytest.mark.parametrize("code", blocks("sh"))
def test_shell_blocks_run(code, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    assert output_of(["bash", "-ec", runnable(code, port)], tmp_path).strip() or list(tmp_path.iterdir())


@pytest.mark.real
@pytest.mark.slow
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


def names_with_a_row(*pages):
    """The names in code type in the first cell of a table's row, where another cell says something."""
    text = "\n".join(PAGES[ROOT / "docs" / page] for page in pages)
    cells = re.findall(r"^\|([^|\n]*)\|.*\w.*\|$", text, re.MULTILINE)
    return {name.lstrip("-").replace("-", "_") for cell in cells for name in re.findall(r"`([\w-]+)", cell)}


@pytest.mark.parametrize(
    ("options", "pages"),
    [
        (EngineArgs, ["engine.md", "quantization.md", "gpu.md", "lora.md"]),
        (SamplingParams, ["sampling.md", "probabilities.md", "beam-search.md"]),
        (Settings, ["server.md"]),
    ],
)
def test_every_option_has_a_row_on_its_page(options, pages):
    effective = {name for name, option in declared(options).items() if not option.no_effect}
    assert effective - names_with_a_row(*pages) == set()
