import dataclasses
import re
from pathlib import Path

import pytest

from oddsmith import EngineArgs, SamplingParams

ROOT = Path(__file__).parent.parent
PAGES = {page: page.read_text() for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
CODE = {page.name: "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) for page, text in PAGES.items()}


@pytest.mark.real
@pytest.mark.parametrize("page", [page for page, code in CODE.items() if code])
def test_python_blocks_run(page, capsys):
    exec(compile(CODE[page], page, "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out.strip()


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / (file or page.name)).resolve()
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in ["", *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings)], (
                page,
                file,
            )


def test_every_option_is_documented():
    words = set(re.findall(r"\w+", " ".join(PAGES.values())))
    assert {field.name for cls in (EngineArgs, SamplingParams) for field in dataclasses.fields(cls)} - words == set()
