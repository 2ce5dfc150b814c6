import functools
import re
import shlex
from pathlib import Path

import jax
import pytest

import timl_jax as timl
from tests import examples

ROOT = Path(__file__).parents[1]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```" in page.read_text()]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_example_runs(page, cli, capfd, request):
    blocks, names = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL), {"__name__": __name__}
    assert {language for language, _ in blocks} <= {"python", "sh"}
    examples.prepare("".join(code for _, code in blocks), request)
    for language, code in blocks:
        if language == "python":
            with jax.numpy_rank_promotion("allow"):
                exec(compile(code, page.name, "exec"), names)
            capfd.readouterr()  # what it printed is no part of a command's result
        for command in re.findall(r"(?:^|&& )timl (.*)", code, re.MULTILINE):
            assert cli(*shlex.split(command))


def test_every_name_in_the_source_table_exists():
    table = (ROOT / "docs" / "timl-and-aclnn.md").read_text()
    assert len(set(re.findall(r"`(timlUtil\w+)`", table))) == 75 and len(set(re.findall(r"`(aclnn\w+)`", table))) == 6
    for name in re.findall(r"`timl\.([\w.]+)`", table):
        assert callable(functools.reduce(getattr, name.split("."), timl)), name


def test_links_lead_to_a_page_and_its_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], (page.name, anchor)


def test_every_source_file_that_the_manual_names_exists():
    for page in ROOT.glob("docs/*.md"):
        for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
            assert (ROOT / name).exists() or any(ROOT.glob(f"timl_jax/**/{name}")), (page.name, name)
