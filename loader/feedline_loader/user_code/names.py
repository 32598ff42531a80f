"""Which "module:name" a shared server may run."""

import ast
import importlib
import inspect
import symtable
from collections.abc import Collection
from typing import Any

from feedline_protocol.code import Code
from feedline_protocol.errors import AccessError


def check_allowed(code: Code, modules: Collection[str]) -> None:
    """Refuse code that the operator has not named. Nothing has been imported for it yet."""
    if not isinstance(code, str):
        raise AccessError(
            f"The recipe holds the Python object {code.name[:200]}, and only a private server "
            'takes objects. Put it in a module that this server can import, pass "module:name", '
            "and start the server with --allow-code MODULE."
        )
    module, _, name = code.partition(":")
    if module not in modules:
        raise AccessError(
            f"This server may not run {code[:200]!r}. Its operator can allow that with "
            f"--allow-code {module[:200]}."
        )
    if name.startswith("_"):
        raise AccessError(f"{code[:200]!r} is a private name. Name a public function.")


def import_own_definition(code: str) -> Any:
    """The named object, if the module defines it and has not merely taken it from elsewhere."""
    module_name, _, name = code.partition(":")
    module = importlib.import_module(module_name)
    # Not getattr, which would run the module's __getattr__.
    value = vars(module).get(name)
    if value is None or inspect.ismodule(value) or not _defines(module, name, value):
        raise AccessError(
            f"The module {module_name} does not itself define {name[:200]!r}. A shared server "
            "does not run what a module imports. Write a function in that module that calls it."
        )
    return value


def _defines(module: Any, name: str, value: object) -> bool:
    is_own = getattr(value, "__module__", None) == module.__name__
    is_function_or_class = inspect.isroutine(value) or inspect.isclass(value)
    try:
        source = inspect.getsource(module)
    except (OSError, TypeError):
        return is_function_or_class and is_own  # A compiled module has no source.
    table = symtable.symtable(source, module.__name__, "exec")
    if name not in table.get_identifiers() or (symbol := table.lookup(name)).is_imported():
        return False
    # A `def` counts whatever its decorators return.
    if symbol.is_namespace() or is_own:
        return True
    return not is_function_or_class and _builds(ast.parse(source), name)


def _builds(node: ast.AST, name: str) -> bool:
    """Whether the node sets a global as in `name = Compose(...)`, not `name = other.transform`."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return False
    if not isinstance(node, ast.Assign | ast.AnnAssign) or not isinstance(node.value, ast.Call):
        return any(_builds(child, name) for child in ast.iter_child_nodes(node))
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    return any(isinstance(target, ast.Name) and target.id == name for target in targets)
