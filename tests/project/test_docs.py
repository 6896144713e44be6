"""The manual's examples run, its links lead somewhere, and its reference follows the code."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import caffe_compat
from caffe_compat.cli.main import build_app
from caffe_compat.schema.messages import pb
from caffe_compat.schema.text import parse_text
from tests.project.manual import ROOT, SHORTER, StandIns

PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "CHANGELOG.md", "docs/**/*.md", "weights/*.md")
    for path in sorted(ROOT.glob(pattern))
]
BLOCK = re.compile(r"(<!-- not run: [^\n]*-->\n+)?^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# .ci/run and test_installing.py run these lines, except the one for torch's own index, which CI cannot reach.
INSTALLING = re.compile(r"(python3\.14 -m venv|pip install) .*\n")


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    blocks = ((language, code) for excused, language, code in BLOCK.findall(text_of(page)) if not excused)
    return [
        (language, code) for language, code in blocks if language in ("sh", "python") and not INSTALLING.fullmatch(code)
    ]


@pytest.fixture(scope="session")
def stand_ins(tmp_path_factory, shared):
    return StandIns(tmp_path_factory.mktemp("stand-ins"), shared)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path, stand_ins):
    """A page's blocks run in order in one shell. Each Python block is a program of its own."""
    blocks = (code if language == "sh" else f"python -c {shlex.quote(code)}\n" for language, code in examples(page))
    script = "".join(blocks).replace(" && ", "\n")  # a failure before && would not end the script
    for long, short in SHORTER.get(page, {}).items():
        script = script.replace(long, short)
    stand_ins.provide(tmp_path, script)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euxo", "pipefail", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-4000:]}"


@pytest.mark.parametrize("page", SHORTER)
def test_what_is_shortened_is_on_its_page(page):
    code = "".join(code for _, code in examples(page))
    assert [long for long in SHORTER[page] if long not in code] == []


@pytest.mark.parametrize("page", PAGES)
def test_commands_have_the_options_that_are_shown(page):
    """This covers the commands in running text too, and the blocks that are too long to run."""
    commands = get_command(build_app()).commands
    shown = re.findall(
        r"caffe-compat ([a-z_]+)( -[^`\n|;&#]*| [^`\n|;&#]* -[^`\n|;&#]*)", text_of(page).replace("\\\n", "")
    )
    for name, arguments in shown:
        known = {spelling for option in commands[name].params for spelling in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", arguments)) <= known | {"--help"}, f"{name}{arguments}"


@pytest.mark.parametrize("page", PAGES)
def test_prototxt_examples_parse(page):
    kinds = {"curriculum": pb.SolverParameter, "mix": pb.SceneDataParameter, "augment_param": pb.LayerParameter}
    for code in (code for _, language, code in BLOCK.findall(text_of(page)) if language == "prototxt"):
        assert parse_text(code, kinds.get(code.split()[0], pb.NetParameter), page).ListFields()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", text_of(path)))
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", text_of(page))):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text_of("README.md")] == []


def test_the_reference_follows_the_code():
    """In a process of its own, since other tests register layers."""
    done = subprocess.run([sys.executable, ROOT / "docs/reference.py", "--check"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_reference_has_all_that_the_package_offers():
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    listed = {name.partition(".")[0] for names in reference["INTERFACE"].values() for name in names}
    assert listed == set(caffe_compat.__all__)
    assert [name for name in listed if not getattr(caffe_compat, name).__doc__] == []
