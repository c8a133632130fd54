"""Evaluates a device selector as the scheduler would, or says that it cannot.

cel-python parses and walks the expression. This module adds what Kubernetes has on top: optional fields, `cel.bind`,
and the functions of `cel_functions.py`. The API server has type-checked the selector, so only attributes, whose types
it does not know, can be of the wrong type here.
"""

import functools
import re
from typing import Any

from celpy import celtypes
from celpy.celparser import CELParseError, CELParser
from celpy.evaluation import Activation, CELEvalError, Evaluator
from lark import Token, Tree

from deviceplugin.explain.cel_functions import OPERATORS, Domains, Failure, attribute_value, call
from deviceplugin.explain.resource import Device, qualified
from deviceplugin.parsing.quantities import amount

# The parser lacks `a.?b` and `a[?b]`. A field of an optional is optional too, so they become `a.optional().b` and
# `a.optional()[b]`. Strings and comments are matched only to be left as they are.
_OPTIONAL = re.compile(r"""(?s)[rR]('.*?'|".*?")|'(\\.|[^'])*'|"(\\.|[^"])*"|//[^\n]*|(?P<access>[.\[])\s*\?""")
_WRAPPERS = "expr conditionalor conditionaland relation addition multiplication unary member"
_REQUIRED_DRIVER = re.compile(r"""(?:^|&&)\s*device\.driver\s*==\s*['"]([^'"]+)['"]\s*(?:$|&&)""")


class EvaluationError(Exception):
    """The scheduler fails on this selector too."""


class UnsupportedError(Exception):
    """We cannot tell what the scheduler makes of this selector."""


def selects(expression: str, driver: str, device: Device) -> bool:
    """Raises EvaluationError or UnsupportedError."""
    variable = {
        "driver": celtypes.StringType(driver),
        "allowMultipleAllocations": celtypes.BoolType(device.allow_multiple_allocations),
        "attributes": _by_domain({name: attribute_value(one) for name, one in device.attributes.items()}, driver),
        "capacity": _by_domain({name: amount(one.value) for name, one in device.capacity.items()}, driver),
    }
    try:
        value = _Evaluator(parse(expression), Activation(functions=OPERATORS)).with_variable("device", variable)
    except CELParseError:
        raise UnsupportedError("its syntax") from None
    except Exception as error:  # The library lets Python's own errors through, such as for deep nesting.
        raise UnsupportedError(f"{type(error).__name__} in the CEL library") from error
    if isinstance(value, CELEvalError):
        raise (EvaluationError if isinstance(value, Failure) else UnsupportedError)(str(value.args[0])[:200])
    if not isinstance(value, celtypes.BoolType):
        raise EvaluationError("the value is not a bool")
    return bool(value)


def required_driver(expression: str) -> str | None:
    """X, if the expression plainly needs `device.driver == X`."""
    found = _REQUIRED_DRIVER.search(expression)
    return found[1] if found and not re.search(r"\|\||\?|!\s*\(", expression) else None


@functools.cache
def parse(expression: str) -> Tree[Token]:
    text = _OPTIONAL.sub(lambda found: f".optional(){found['access']}" if found["access"] else found[0], expression)
    tree = CELParser().parse(text)
    # Each operand is wrapped once for every level of precedence. Walking those would take most of the time.
    for node in tree.iter_subtrees():
        if node.data in _WRAPPERS.split() and len(node.children) == 1 and isinstance(only := node.children[0], Tree):
            node.set(only.data, only.children)
    return tree


def _by_domain(values: dict[str, object], driver: str) -> Domains:
    domains = Domains()
    for name, value in values.items():
        domain, _, own = qualified(name, driver).partition("/")
        domains.setdefault(domain, {})[own] = value
    return domains


class _Evaluator(Evaluator):
    """Errors are values in CEL, since `||` and `&&` can overrule them."""

    def with_variable(self, name: str, value: Any) -> Any:
        return self.set_activation({name: value}).visit(self.ast)

    def sub_evaluator(self, ast: Any) -> "_Evaluator":
        return _Evaluator(ast, self.activation)

    def function_eval(self, name_token: Token, exprlist: Any = None) -> Any:
        return call(name_token.value, *exprlist)

    def method_eval(self, object: Any, method_ident: Token, exprlist: Any = None) -> Any:
        return call(method_ident.value, object, *([exprlist] if isinstance(exprlist, Exception) else exprlist or ()))

    def member_dot(self, tree: Any) -> Any:
        return call("_[_]", self.visit(tree.children[0]), tree.children[1].value)

    def macro_has_eval(self, exprlist: Any) -> Any:
        owner, field = exprlist.children[0].children
        return call("hasValue", call("_[_]", call("optional", self.visit(owner)), field.value))

    def member_dot_arg(self, tree: Any) -> Any:
        if tree.children[1] == "bind":
            name, value, body = tree.children[2].children
            return self.sub_evaluator(body).with_variable(name.children[0].children[0].value, self.visit(value))
        try:
            return super().member_dot_arg(tree)
        except CELEvalError as error:  # The library's filter() and map() raise theirs.
            return error
