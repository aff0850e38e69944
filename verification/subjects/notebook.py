"""Run the imports and definitions of a notebook that one name needs, and nothing else."""

import ast
import linecache
import re
import symtable
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import ModuleType

from verification.common.errors import UsageError, did_you_mean
from verification.subjects.functions.function import partner_names

MAGIC = re.compile(r"^([ \t]*)(?:[%!?].*|\w+ *= *[%!].*|[\w.]+\?+)$", re.MULTILINE)
RUNS_PYTHON = "%%time", "%%capture"
DEFINITIONS = ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    cell: str  # its name in a traceback

    @cached_property
    def source(self) -> str:
        return ast.unparse(self.node)

    @cached_property
    def _table(self) -> symtable.SymbolTable:
        return symtable.symtable(self.source, self.cell, "exec")

    @cached_property
    def binds(self) -> set[str]:
        return {
            s.get_name() for s in self._table.get_symbols() if s.is_assigned() or s.is_imported()
        }

    @cached_property
    def uses_now(self) -> set[str]:
        return {s.get_name() for s in self._table.get_symbols() if s.is_referenced()}

    @cached_property
    def uses_later(self) -> set[str]:
        """The globals that its functions look up when they are called."""
        return {name for child in self._table.get_children() for name in _globals_in(child)}

    @cached_property
    def extends(self) -> set[str]:
        """The names that it adds to, as `BN.backward = backward` or `@add_to(BN)` does."""
        targets = [t for t in getattr(self.node, "targets", []) if isinstance(t, ast.Attribute)]
        calls = [d for d in getattr(self.node, "decorator_list", []) if isinstance(d, ast.Call)]
        owners = [target.value for target in targets] + [a for call in calls for a in call.args]
        return {owner.id for owner in owners if isinstance(owner, ast.Name)}


def _globals_in(table: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals_in, table.get_children()))


def _defines(node: ast.AST) -> bool:
    if isinstance(node, ast.If | ast.Try | ast.ExceptHandler):
        inner = (
            n for n in ast.iter_child_nodes(node) if isinstance(n, ast.stmt | ast.ExceptHandler)
        )
        return all(_defines(n) or isinstance(n, ast.Pass | ast.Expr | ast.Raise) for n in inner)
    return isinstance(node, DEFINITIONS) or ast.unparse(node).startswith("sys.path.")


def _statements(path: Path, broken: list[str]) -> Iterator[Statement]:
    import nbformat  # slow to import

    try:
        cells = nbformat.reads(path.read_text(encoding="utf-8-sig"), as_version=4).cells
        sources = [cell.source if cell.cell_type == "code" else "" for cell in cells]
    except (ValueError, AttributeError, nbformat.ValidationError) as error:
        raise UsageError(f"{path} is cut off, or is no notebook: {str(error)[:200]}") from error
    for number, source in enumerate(sources, 1):
        if source.startswith("%%") and not source.startswith(RUNS_PYTHON):
            continue
        name = f"{path}, cell {number}"
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        try:
            nodes = (part for node in _parsed(source).body for part in _one_by_one(node))
            yield from (Statement(node, name) for node in nodes if _defines(node))
        except SyntaxError as error:
            broken.append(f"; cell {number} is not Python: {error.msg}, at line {error.lineno}")


def _one_by_one(node: ast.stmt) -> list[ast.stmt]:
    """`import torch, torchvision` as two statements, of which one may not be needed."""
    if not isinstance(node, ast.Import):
        return [node]
    return [ast.copy_location(ast.Import([name]), node) for name in node.names]


def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:  # a line that starts with % can also continue an expression
        return ast.parse(MAGIC.sub(r"\1pass", source))


def _needed(statements: list[Statement], names: set[str]) -> list[Statement]:
    """A name means its last definition, as when the notebook has run from top to bottom."""
    chosen: set[Statement] = set()

    def need(name: str, before: int) -> None:
        earlier = [index for index in range(before) if name in statements[index].binds]
        if earlier and take(earlier[-1]) and isinstance(statements[earlier[-1]].node, ast.ClassDef):
            for index in range(earlier[-1], len(statements)):
                if name in statements[index].extends:
                    take(index)

    def take(index: int) -> bool:
        if is_new := (statement := statements[index]) not in chosen:
            chosen.add(statement)
            for name in statement.uses_now | statement.uses_later:
                need(name, index)
            for name in statement.uses_later:
                need(name, len(statements))
        return is_new

    for name in names:
        need(name, len(statements))
    defined = set(dir(sys.modules["builtins"])).union(*(s.binds for s in statements))
    is_complete = all(s.uses_now | s.uses_later <= defined for s in chosen)
    for index, statement in enumerate(statements):
        is_star = statement.source.endswith("import *")
        if statement.source.startswith("sys.path.") or (is_star and not is_complete):
            take(index)
    return [statement for statement in statements if statement in chosen]


def module_from(path: Path, name: str) -> ModuleType:
    """`name` may be dotted. The module's `__source__` is the code that was run."""
    broken: list[str] = []
    statements, first = list(_statements(path, broken)), name.partition(".")[0]
    if first not in (defined := set[str]().union(*(s.binds for s in statements))):
        raise UsageError(
            f"{path} defines no {first}{did_you_mean(first, defined)}{''.join(broken)}"
        )
    needed = _needed(statements, {first, *partner_names(first)})
    module = ModuleType(f"notebook_{zlib.crc32(bytes(path.resolve())):x}")
    vars(module).update(__file__=str(path), __source__="\n".join(s.source for s in needed))
    sys.modules[module.__name__] = module
    for statement in needed:
        code = compile(ast.Module([statement.node], []), statement.cell, "exec", dont_inherit=True)
        exec(code, vars(module))
    return module
