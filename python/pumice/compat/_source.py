"""Reads from a Python file how it guards its imports, and which names of a library it uses."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

IMPORT_ERRORS = {"ImportError", "ModuleNotFoundError", "PackageNotFoundError"}
ALL_ERRORS = {"Exception", "BaseException"}


class Guard:
    """An `except` clause or a `with suppress(...)`, and the lines that it protects."""

    def __init__(
        self, body: list[ast.stmt], caught: list[ast.expr], handler: list[ast.stmt]
    ) -> None:
        self.lines = _lines(body)
        self.caught = {_last_name(node) for each in caught for node in ast.walk(each)}
        self._gives_up = any(map(_ends_the_program, handler))
        self._imports = _packages_imported(handler)

    def survives(self, errors: set[str], missing: frozenset[str]) -> bool:
        """Whether it catches one of `errors`, and goes on without the `missing` packages."""
        return bool(self.caught & errors) and not self._gives_up and not self._imports & missing


def guards_around(file: str, line: int) -> list[Guard]:
    return [guard for guard in _guards(file) if line in guard.lines]


@functools.cache
def mentions(file: str, packages: frozenset[str]) -> bool:
    source = "".join(linecache.getlines(file)).lower()
    return any(name.lower() in source for name in packages)


@functools.cache
def asserted_lines(file: str) -> set[int]:
    asserts = (node for node in ast.walk(_parse(file)) if isinstance(node, ast.Assert))
    return {line for each in asserts for line in _lines([each])}


def optional_uses(file: str, packages: frozenset[str]) -> Iterator[list[str]]:
    """The dotted names in `packages` whose absence would stop a file that can run without them.

    Each comes with all its readings, since two imports may bind the same variable.
    """
    if not mentions(file, packages) or _packages_imported((tree := _parse(file)).body) & packages:
        return
    meanings: dict[str, list[str]] = {}
    for node in ast.walk(tree):
        for name, variable, meaning in _imported(node):
            if name.partition(".")[0] in packages:
                meanings.setdefault(variable, []).append(meaning)
                if not _is_caught(file, node, IMPORT_ERRORS):
                    yield [name]
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            variable, *attributes = _dotted(node)
            if variable in meanings and not _is_caught(file, node, {"AttributeError"}):
                yield [".".join([each, *attributes]) for each in meanings[variable]]


def _is_caught(file: str, node: ast.AST, errors: set[str]) -> bool:
    guards = guards_around(file, getattr(node, "lineno", 0))
    return any(guard.caught & (errors | ALL_ERRORS) for guard in guards)


def _parse(file: str) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has already given those of this source
            return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@functools.cache
def _guards(file: str) -> list[Guard]:
    guards = []
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.Try):
            for clause in node.handlers:
                caught = clause.type or ast.Name("BaseException")
                guards.append(Guard(node.body, [caught], clause.body))
        elif isinstance(node, ast.With):
            for call in (item.context_expr for item in node.items):
                if isinstance(call, ast.Call) and _last_name(call.func) == "suppress":
                    guards.append(Guard(node.body, call.args, []))
    return guards


def _lines(body: list[ast.stmt]) -> range:
    return range(body[0].lineno, (body[-1].end_lineno or body[-1].lineno) + 1)


def _last_name(node: ast.AST) -> str | None:
    return getattr(node, "id", None) or getattr(node, "attr", None)


def _dotted(node: ast.expr) -> list[str]:
    if isinstance(node, ast.Attribute):
        return [*_dotted(node.value), node.attr]
    return [getattr(node, "id", "")]


def _ends_the_program(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _last_name(statement.value.func) == "exit"
    return isinstance(statement, ast.Raise)


def _packages_imported(statements: list[ast.stmt]) -> set[str]:
    return {name.partition(".")[0] for each in statements for name, _, _ in _imported(each)}


def _imported(node: ast.AST) -> Iterator[tuple[str, str, str]]:
    """Each name that a statement imports, the variable that it binds, and what that then means."""
    if isinstance(node, ast.ImportFrom) and node.level == 0:
        for alias in node.names:
            name = f"{node.module}.{alias.name}".removesuffix(".*")
            yield name, alias.asname or alias.name, name
    elif isinstance(node, ast.Import):
        for alias in node.names:
            package = alias.name.partition(".")[0]
            yield alias.name, alias.asname or package, alias.name if alias.asname else package
