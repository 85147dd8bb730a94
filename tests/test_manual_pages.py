"""The manual is whole: its links lead somewhere, its tables match the code, and a test runs each of its examples."""

import ast
import re
import runpy
import shlex

import pytest

from reshard.models.families.registry import families
from reshard.transforms.quantization.schemes import quantizers
from tests.support.manual import ROOT, all_blocks, command, commands_in, loose_commands

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

# Programs that the manual names, and the file that runs each without taking it from the page.
RUN_BY = {
    "scripts/demo": "tests/test_manual.py",
    "scripts/benchmark": "tests/test_manual.py",
    "scripts/test": ".ci/run",
    ".ci/check-wheel": ".ci/run",
    "python scripts/resume_example.py": "tests/training/test_jobs.py",
    "python scripts/transfer_example.py": "tests/training/transfer/test_transfers.py",
    "python scripts/write_reference.py": "tests/test_manual_pages.py",
    "eval '$(reshard --show-completion bash)'": "tests/cli/test_commands.py",
}
NOT_RUN = (
    ".ci/run",  # it runs these tests
    "scripts/fuzz",  # it installs atheris; tests/fuzz runs its targets
    "python -m tests.frozen.surface",  # tests/frozen calls the function whose result it prints
)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/write_reference.py"))["pages"]().items():
        assert path.read_text() == text, "Run python scripts/write_reference.py."


def in_tables(page, column, row=""):
    """The names in this column of the page's rows that start so."""
    rows = re.findall(rf"^\| {row}.*", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return {name for cells in rows for name in re.findall(r"`([\w-]+)`", cells.split("|")[column])}


@pytest.mark.parametrize("framework", ["Megatron", "torchtitan", "vLLM"])
def test_the_table_of_what_works_has_the_families_of_the_code(framework):
    declared = {name for name, family in families().items() if getattr(family, framework.lower())}
    proved, not_run = (in_tables("reference/families.md", column, framework) for column in (2, 4))
    assert proved | (not_run & families().keys()) == declared


def test_the_tables_have_every_scheme_and_recipe():
    assert in_tables("reference/quantization.md", 1) >= quantizers().keys()
    recipes = {file.stem for file in (ROOT / "reshard/transforms/recipes/builtin").glob("*.toml")}
    assert in_tables("reference/migrations.md", 1, r"`\w+-to-") == recipes


def test_the_guides_are_short_and_all_in_the_contents():
    guides = list((ROOT / "docs/guides").glob("*.md"))
    assert sum(len(guide.read_text().split()) for guide in guides) < 5000
    contents = (ROOT / "docs/README.md").read_text()
    pages = [page.relative_to(ROOT / "docs") for page in [*guides, *(ROOT / "docs/reference").glob("*.md")]]
    assert [page for page in pages if f"({page})" not in contents] == []


def takes_all(node, parents):
    """Whether these blocks all go to a function or a loop, or are unpacked, which fails if their number changes."""
    match parent := parents[node]:
        case ast.BinOp():
            return takes_all(parent, parents)
        case ast.Assign(targets=[ast.List(names) | ast.Tuple(names)]):
            return not any(isinstance(name, ast.Starred) for name in names)
        case ast.comprehension(ifs=conditions):
            return not conditions
        case ast.Call(ast.Name("follow") | ast.Attribute(attr="param")) | ast.For():
            return True
    return False


def examples_that_run(source):
    """Yields the page with each language whose blocks all run, each single command, and each layout's first line."""
    tree = ast.parse(source)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node in parents:
        match node:
            case ast.Call(ast.Name("blocks"), [ast.Constant(page), *languages]) if takes_all(node, parents):
                yield from ((ROOT / page, language.value) for language in languages)
            case ast.Call(ast.Name("command"), [ast.Constant(str(page)), ast.Constant(start)]) if page.endswith(".md"):
                yield ROOT / page, shlex.join(command(page, start))
            case ast.Call(ast.Name("documented_layout"), [ast.Constant(name), _]):
                yield ROOT / "docs/reference/layouts.md", f"# {name}"


def examples_left_out(page, run):
    commands = loose_commands(page)
    for language, text in all_blocks(page):
        if language in ("", "text") or (page, language) in run:
            continue
        if language == "sh":
            commands += commands_in(text)
        elif (page, first_line := text.partition("\n")[0]) not in run:
            yield first_line
    for line in map(shlex.join, commands):
        is_synopsis = re.fullmatch(r"reshard \w+( [A-Z.]+)*", line)
        is_listed = any(f"{line} ".startswith(f"{program} ") for program in (*RUN_BY, *NOT_RUN))
        if not (is_synopsis or is_listed or (page, line) in run):
            yield line


def test_every_example_is_run_by_a_test():
    sources = [path.read_text() for path in (ROOT / "tests").rglob("*.py")]
    takers = [source for source in sources if "support.manual" in source or "documented_layout" in source]
    run = {example for source in takers for example in examples_that_run(source)}
    assert [(page.name, example) for page in PAGES for example in examples_left_out(page, run)] == []


@pytest.mark.parametrize(("program", "file"), RUN_BY.items())
def test_the_listed_files_run_their_programs(program, file):
    assert shlex.split(program)[-1].rpartition("/")[2] in (ROOT / file).read_text()


SMALL_PAGE = """
```sh
reshard inspect one
```
```sh
reshard inspect two
```
```python
print(3)
```
"""
ALL = ["print(3)", "reshard inspect one", "reshard inspect two"]


@pytest.mark.parametrize(
    ("more", "source", "left_out"),
    [
        ("", "follow(cli, blocks(PAGE, 'sh', 'python'))", []),
        ("", "[(_, first), (_, second)] = blocks(PAGE, 'sh')", ALL[:1]),
        ("", "first, *others = blocks(PAGE, 'sh')", ALL),
        ("", "follow(cli, blocks(PAGE, 'sh', 'python')[:1])", ALL),
        ("", "[text for _, text in blocks(PAGE, 'sh') if 'one' in text]", ALL),
        ("", "# follow(cli, blocks(PAGE, 'sh', 'python'))", ALL),
        ("", "command(PAGE, 'two')", ALL[:2]),
        ("| `vllm serve it` | `reshard diff` |", "for _ in blocks(PAGE, 'sh', 'python'): ...", ["vllm serve it"]),
        ("```\nsrun it\n```", "for _ in blocks(PAGE, 'sh', 'python'): ...", ["srun it"]),
    ],
)
def test_an_example_that_nothing_runs_is_found(more, source, left_out, tmp_path):
    (page := tmp_path / "page.md").write_text(SMALL_PAGE + more)
    run = set(examples_that_run(source.replace("PAGE", repr(str(page)))))
    assert list(examples_left_out(page, run)) == left_out
