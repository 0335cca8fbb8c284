"""The manual's maps are true, and the package keeps the shape that they describe."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.support.manual import PAGES
from tests.support.servers import ROOT

PACKAGE = ROOT / "django_idempotency"
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()
MODULES = {path: ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}

# Django's, in its manual or in the admin's addresses, and those of Python's own library.
DOCUMENTED = {"_meta", "_state", "_db", "_changelist_filters"}
DOCUMENTED |= {"_make", "_replace", "_fields", "_exit"}
# Undocumented, though no underscore says so.
PRIVATE_IN_EFFECT = {
    *("run_on_commit", "needs_rollback", "savepoint_ids", "atomic_blocks", "commit_on_exit"),
    *("execute_wrappers", "routers", "csrf_processing_done", "thread_sensitive_context"),
    *("__closure__", "__ninja_param_source__", "f_code", "co_name", "closed_in_transaction"),
}


@pytest.mark.any_database
def test_the_index_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "docs/README.md").read_text(), re.M)
    assert sorted(listed) == sorted(page.name for page in PAGES if page.name != "README.md")


@pytest.mark.any_database
def test_the_architectures_paths_exist():
    paths = set(re.findall(r"[\w/]+(?:\.py\b|/(?=[`\s]))", ARCHITECTURE))
    assert {"_engine/", "_engine/modes.py", "models.py"} <= paths
    assert {
        path for path in paths if not ((PACKAGE / path).exists() or (ROOT / path).exists())
    } == set()


def is_self(node):
    return isinstance(node, ast.Name) and node.id in ("self", "cls")


def private_parts_in_use():
    """Attributes of other objects, by dot or by name, that the package itself never defines."""
    used, ours = set(), set()
    for node in (node for tree in MODULES.values() for node in ast.walk(tree)):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                ours.add(node.name)
            case ast.Name(ctx=ast.Store()):
                ours.add(node.id)
            case ast.Attribute(ctx=ast.Store()) if is_self(node.value):
                ours.add(node.attr)
            case ast.Attribute():
                used.add(node.attr)
            case ast.Constant(value=str()):
                used.add(node.value)
            case ast.ImportFrom(level=0):
                used.update(node.module.split("."), (each.name for each in node.names))
    underscored = {name for name in used if re.fullmatch(r"_(?!idempotency)[a-z]\w*", name)}
    return (underscored - ours - DOCUMENTED) | (used & PRIVATE_IN_EFFECT)


@pytest.mark.any_database
def test_the_architecture_lists_each_private_part_and_no_other():
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \|", ARCHITECTURE.partition("rivate parts\n")[2], re.M)
    assert rows
    listed = set()
    for path, parts in rows:
        names, source = re.findall("`(.*?)`", parts), (PACKAGE / path).read_text()
        assert [name for name in names if name in source], path
        listed.update(names)
    assert private_parts_in_use() - listed == set()
    everything = "".join(path.read_text() for path in MODULES)
    assert {name for name in listed if name not in everything} == set()


def imports_of(path):
    """Also those inside functions, but not those that only a type checker follows."""
    package = ".".join(path.parent.relative_to(ROOT).parts)
    pending = [MODULES[path]]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ImportFrom) and node.level:
            base = resolve_name("." * node.level + (node.module or ""), package)
            for each in node.names:
                places = (f"{base}.{each.name}", base, f"{base}.__init__")
                files = (ROOT / f"{place.replace('.', '/')}.py" for place in places)
                yield next(file for file in files if file in MODULES)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)


@pytest.mark.any_database
def test_no_module_imports_itself_through_others():
    order = list(
        TopologicalSorter({path: set(imports_of(path)) for path in MODULES}).static_order()
    )
    assert order.index(PACKAGE / "models.py") < order.index(PACKAGE / "_engine/store.py")
