"""Parses the part of CEL that device selectors commonly use."""

import functools
import re
from typing import Any, NamedTuple

_TOKEN = re.compile(
    r"""\s+|//[^\n]*|(?P<token>'[^'\\\n]*'|"[^"\\\n]*"|[0-9]{1,18}(?![\w.])|[A-Za-z_]\w*|&&|\|\||[=!<>]=|[-<>!()\[\].,?:])""",
    re.ASCII,
)
_LOOSEST_FIRST = (("||",), ("&&",), ("==", "!=", "<", "<=", ">", ">=", "in"))


class UnsupportedError(Exception):
    """The expression may be good CEL, but is beyond this evaluator."""


class Tree(NamedTuple):
    kind: str  # an operator, or literal, name, list, field, index, function or method
    value: Any = None
    operands: tuple["Tree", ...] = ()


@functools.lru_cache(maxsize=256)
def parse(expression: str) -> Tree:
    parser = _Parser(expression)
    tree = parser.expression()
    parser.expect("")
    return tree


class _Parser:
    """A recursive-descent parser for one expression."""

    def __init__(self, expression: str) -> None:
        tokens, position = [], 0
        while position < len(expression):
            if not (match := _TOKEN.match(expression, position)):
                raise UnsupportedError(f"the text at {expression[position : position + 20]!r}")
            tokens.append(match["token"])
            position = match.end()
        self._tokens = ["", *filter(None, reversed(tokens))]  # a stack, on which "" marks the end

    def expression(self) -> Tree:
        test = self._binary(0)
        if not self._take("?"):
            return test
        chosen = self._binary(0)
        self.expect(":")
        return Tree("?", None, (test, chosen, self.expression()))

    def expect(self, token: str) -> None:
        if self._tokens[-1] != token:
            raise self._unexpected()
        self._tokens.pop()

    def _unexpected(self) -> UnsupportedError:
        return UnsupportedError(f"the text at {self._tokens[-1]!r}" if self._tokens[-1] else "its end")

    def _take(self, *tokens: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in tokens else ""

    def _binary(self, level: int) -> Tree:
        if level == len(_LOOSEST_FIRST):
            return self._unary()
        tree = self._binary(level + 1)
        while operator := self._take(*_LOOSEST_FIRST[level]):
            tree = Tree(operator, None, (tree, self._binary(level + 1)))
        return tree

    def _unary(self) -> Tree:
        if operator := self._take("!", "-"):
            return Tree(operator, None, (self._unary(),))
        tree = self._primary()
        while opening := self._take(".", "["):
            if opening == "[":
                tree = Tree("index", None, (tree, self.expression()))
                self.expect("]")
                continue
            name = self._name()
            tree = Tree("method", name, (tree, *self._until(")"))) if self._take("(") else Tree("field", name, (tree,))
        return tree

    def _primary(self) -> Tree:
        if self._take("("):
            tree = self.expression()
            self.expect(")")
            return tree
        if self._take("["):
            return Tree("list", None, self._until("]"))
        if word := self._take("true", "false"):
            return Tree("literal", word == "true")
        if self._tokens[-1].isdigit():
            return Tree("literal", int(self._tokens.pop()))
        if self._tokens[-1].startswith(("'", '"')):
            return Tree("literal", self._tokens.pop()[1:-1])
        name = self._name()
        return Tree("function", name, self._until(")")) if self._take("(") else Tree("name", name)

    def _name(self) -> str:
        if not self._tokens[-1].isidentifier():
            raise self._unexpected()
        return self._tokens.pop()

    def _until(self, closing: str) -> tuple[Tree, ...]:
        items: list[Tree] = []
        while not self._take(closing):
            if items:
                self.expect(",")
            items.append(self.expression())
        return tuple(items)
