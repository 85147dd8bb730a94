"""The expressions in a recipe. They are a small part of Python's syntax, and are interpreted here, never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from reshard.errors import InvalidError
from reshard.text import brief

Lazy = Callable[[], Any]

_MAX_LENGTH = 2000
_MAX_NUMBER = 1 << 63
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_SYNTAX = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Subscript, ast.Call, ast.keyword, ast.IfExp),
    *(ast.UnaryOp, ast.Not, ast.USub, ast.BoolOp, ast.And, ast.Or, ast.BinOp, ast.Compare),
    *_ARITHMETIC,
    *_COMPARISONS,
)
_CONSTANTS = {"true": True, "false": False, "null": None}  # as TOML and JSON spell them


@lru_cache(maxsize=1024)
def parse(text: str) -> ast.expr:
    try:
        if len(text) > _MAX_LENGTH or "\\" in text:
            raise SyntaxError(f"it is longer than {_MAX_LENGTH} characters, or has a backslash")
        tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it cannot be parsed"
        raise InvalidError(f"{brief(text)} is no expression: {reason}. Write it like 'heads * head_dim'.") from None
    if not all(isinstance(node, _SYNTAX) for node in ast.walk(tree)):
        raise InvalidError(
            f"{brief(text)} has more than an expression may: names, values, lists, + - * / // %, comparisons, "
            "and, or, not, if-else, indexing and calls. Write it with these."
        )
    return tree


class Interpreter:
    """Keyword arguments reach a function unevaluated, so that a default is only worked out when it is needed."""

    def __init__(self, look_up: Callable[[str], Any], functions: Mapping[str, Callable[..., Any]]) -> None:
        self._look_up, self._functions = look_up, functions

    def evaluate(self, text: str) -> Any:
        try:
            return self._value(parse(text))
        except InvalidError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError, RecursionError) as error:
            raise InvalidError(f"Cannot work out {brief(text)}: {error}. Correct it, or the values it uses.") from None

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=bool() | int() | float() | str() | None as value):
                return value
            case ast.Name(name):
                return _CONSTANTS[name] if name in _CONSTANTS else self._look_up(name)
            case ast.List(items) | ast.Tuple(items):
                return [self._value(item) for item in items]
            case ast.Subscript(items, index):
                return self._value(items)[self._value(index)]
            case ast.UnaryOp(op, operand):
                return not self._value(operand) if isinstance(op, ast.Not) else -_number(self._value(operand))
            case ast.BinOp(left, op, right):
                return _number(_ARITHMETIC[type(op)](_number(self._value(left)), _number(self._value(right))))
            case ast.BoolOp(op, operands):
                for operand in operands:
                    if bool(result := self._value(operand)) == isinstance(op, ast.Or):
                        break
                return result
            case ast.Compare(first, ops, others):
                values = [self._value(side) for side in (first, *others)]
                return all(_COMPARISONS[type(op)](*values[i : i + 2]) for i, op in enumerate(ops))
            case ast.IfExp(test, then, otherwise):
                return self._value(then if self._value(test) else otherwise)
            case ast.Call(ast.Name(name), arguments, keywords) if name in self._functions:
                lazy = {str(keyword.arg): partial(self._value, keyword.value) for keyword in keywords}
                return self._functions[name](*map(self._value, arguments), **lazy)
        raise ValueError(f"{ast.unparse(node)} is no value, and no call of {', '.join(self._functions)}")


def _number(value: object) -> int | float:
    if not isinstance(value, int | float) or not abs(value) < _MAX_NUMBER:
        raise ValueError(f"{brief(value)} is not a number below 2**63")
    return value
