"""The manual is true: its commands run, and its tables and code are the real ones."""

import json
import os
import re
import subprocess

import jsonschema
import pytest
import yaml
from harness import BIN, DTRAIN, ROOT, SMOKE

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
INDEX = ROOT / "docs" / "README.md"
SCHEMA = ROOT / "docs" / "config.schema.json"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def links(page):
    """The file and the anchor of each link that stays within the checkout."""
    prose = "".join(page.read_text().split("```")[::2])
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        yield (page.parent / target).resolve() if target else page, anchor


def printed(*arguments):
    return subprocess.check_output([DTRAIN, *arguments], text=True)


@pytest.fixture
def workspace(tmp_path):
    """What the manual assumes that a reader has. Its hosts are this machine."""
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "train.py").write_text("print('training')")
    (tmp_path / "hosts").write_text("localhost slots=2\n")
    return {"PATH": f"{BIN}:{os.environ['PATH']}"}


# A block marked `sh` runs as it stands. One marked `console` needs other machines or a long build.
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")], ids=name_of)
def test_the_commands_run(start, workspace, page):
    job = start("bash", "-euo", "pipefail", "-c", "".join(blocks(page, "sh")), env=workspace)
    assert job.process.wait() == 0, job.stderr
    job.wait_until_nothing_is_left()


def test_the_other_commands_name_real_scripts_and_flags():
    text = "".join(block for page in PAGES for block in blocks(page, "console"))
    for script in re.findall(r"\bscripts/[\w-]+", "".join(page.read_text() for page in PAGES)):
        assert (ROOT / script).exists()
    flags = [
        flag
        for line in re.findall(r"dtrain launch(.*)", text)
        for flag in re.findall(r" (--[\w-]+)", line.partition(".py ")[0])
    ]
    assert flags
    assert [flag for flag in flags if flag not in printed("launch", "--help")] == []


def test_the_code_is_taken_from_examples_that_are_built():
    def squeezed(text):
        return re.sub(r"\s+", "", text)

    examples = [squeezed(file.read_text()) for file in (ROOT / "worker" / "examples").glob("*.cpp")]
    shown = [block for page in PAGES for block in blocks(page, "cpp")]
    for block in (block for page in PAGES for block in blocks(page, "diff")):
        shown += [
            re.sub(rf"^{other}.*|^.", "", block, flags=re.MULTILINE) for other in (r"\+", "-")
        ]
    assert len(shown) >= 3
    for block in shown:
        assert any(squeezed(block) in example for example in examples), block


def test_every_link_leads_somewhere():
    for page in PAGES:
        for file, anchor in links(page):
            assert file.exists(), f"{name_of(page)}: {file}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert not anchor or anchor in anchors, f"{name_of(page)}: {file}#{anchor}"


def test_the_index_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links(INDEX)} == {ROOT / "README.md", INDEX}


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) < 26_000


def test_the_reference_and_the_schema_are_those_of_the_program():
    assert SCHEMA.read_text() == printed("schema"), "run dtrain schema >docs/config.schema.json"
    assert printed("schema", "--markdown") in (ROOT / "docs/reference/config.md").read_text()


def test_the_schema_judges_configs_as_dtrain_does(start, tmp_path):
    validator = jsonschema.Draft7Validator(json.loads(SCHEMA.read_text()))
    validator.check_schema(validator.schema)
    good = [
        file.read_text()
        for file in [*ROOT.glob("configs/*.yaml"), *ROOT.glob("tests/fixtures/*/config.yaml")]
    ]
    good += [block for page in PAGES for block in blocks(page, "yaml")]
    for text in good:
        validator.validate(yaml.safe_load(text))
    for more, status in [
        ("ddp: {backend: GLOO, timeout: 1e3}\neval: {metrics: f1}\nx-mine: 1", 0),
        ("ddp: {backend: glue}", 2),
        ("ddp: {timeout: -1}", 2),
        ("schedule: {nme: linear}", 2),
        ("folds: many", 2),
    ]:
        (tmp_path / "job.yaml").write_text(SMOKE.read_text() + more)
        start(DTRAIN, "launch", "--dry-run", "job.yaml").finish(status)
        assert validator.is_valid(yaml.safe_load(SMOKE.read_text() + more)) == (status == 0), more


@pytest.mark.parametrize(
    ("typed", "offered"), [("st", "status stacks stop store"), ("launch --max-r", "--max-restarts")]
)
def test_bash_completes(start, typed, offered):
    script = f"""source <({DTRAIN} completion bash); COMP_WORDS=(dtrain {typed})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _dtrain; echo "${{COMPREPLY[*]}}" """
    assert start("bash", "-c", script).finish().stdout.strip() == offered


def test_every_command_has_help_and_the_versions_agree():
    for command in re.findall(r"^  (\w+)   ?", printed("--help"), re.MULTILINE):
        assert f"Usage: dtrain {command}" in printed(command, "--help")
    recipe = yaml.safe_load((ROOT / "packaging" / "conda" / "recipe.yaml").read_text())
    assert printed("--version") == f"dtrain {recipe['package']['version']}\n"
