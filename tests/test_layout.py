"""The layout that the header of hecgd.py promises, and that of the tests."""

import ast
import bisect
import re
from pathlib import Path

SOURCE = (Path(__file__).resolve().parents[1] / "hecgd.py").read_text(encoding="utf-8")
HEADINGS = {
    number: match[1]
    for number, line in enumerate(SOURCE.splitlines(), 1)
    if (match := re.fullmatch(r"# ---- (\d+\. .*?) -+", line))
}


def names(statement, context):
    return {n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and type(n.ctx) is context}


def test_the_header_lists_the_sections():
    header = ast.get_docstring(ast.parse(SOURCE))
    assert re.findall(r"^ ?(\d+\. .*)", header, re.MULTILINE) == list(HEADINGS.values())


def test_each_section_uses_only_the_sections_below_it():
    defined, used = {}, set()
    for statement in ast.parse(SOURCE).body:
        if section := bisect.bisect(list(HEADINGS), statement.lineno):
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            own = [statement.name] if is_definition else names(statement, ast.Store)
            defined |= {name: section for name in own if name.startswith("_")}
            used |= {(name, section) for name in names(statement, ast.Load)}
    assert not sorted((name, user) for name, user in used if defined.get(name, user) < user)


def test_no_test_file_imports_another():
    for path in Path(__file__).parent.rglob("*.py"):
        assert not re.search(r"^(from|import) test_", path.read_text(), re.MULTILINE), path
