"""Runs a Jinja template as transformers does, but with limits on its time and its output.

A template comes with a model, so it is a stranger's program. Jinja's sandbox keeps it from Python's
internals, from files and from changing its arguments, but lets it run and grow without end.
"""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
from jinja2 import nodes
from jinja2.exceptions import SecurityError

from inphase.runtime import limits

_GUARD = "inphase guard"  # no template can spell a filter with a space
_LARGEST_NUMBER_BITS = 2**16


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        self._environment = _Environment()
        tree = self._environment.parse(source)
        # Whatever runs long does so in a loop or a call, and whatever grows is stored or passed.
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _guarded(loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _guarded(assignment.node)
        tree.set_environment(self._environment)
        self._template = self._environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        self._environment.deadline = time.monotonic() + limits.MAX_RENDER_SECONDS
        pieces = []
        length = 0
        for piece in self._template.generate(variables):
            pieces.append(piece)
            length += len(piece)
            if length > limits.MAX_RENDERED_LENGTH:
                _refuse_size()
        return "".join(pieces)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
            optimized=False,  # or constants would be computed while compiling, before any limit
        )
        self.deadline = float("inf")
        self.filters["tojson"] = _to_json
        self.filters[_GUARD] = self._guard
        self.globals["raise_exception"] = _raise_exception
        self.globals["strftime_now"] = datetime.now().strftime
        del self.globals["lipsum"]

    def call(self, context: jinja2.runtime.Context, callee: Any, /, *args: Any, **kw: Any) -> Any:
        for argument in (*args, *kw.values()):
            self._guard(argument)
        return self._guard(super().call(context, callee, *args, **kw))

    def call_binop(
        self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any
    ) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            bits = bits * right if operator == "**" else bits + right.bit_length()
            if bits > _LARGEST_NUMBER_BITS:
                raise SecurityError("it computes a number that is too large")
        for repeated, times in ((left, right), (right, left)):
            is_repeat = isinstance(repeated, str | list | tuple) and isinstance(times, int)
            if is_repeat and len(repeated) * times > limits.MAX_RENDERED_LENGTH:
                _refuse_size()
        return super().call_binop(context, operator, left, right)

    def _guard(self, value: Any) -> Any:
        if time.monotonic() > self.deadline:
            raise SecurityError(
                f"it runs longer than the limit of {limits.MAX_RENDER_SECONDS:g} seconds"
            )
        if isinstance(value, str | list | tuple) and len(value) > limits.MAX_RENDERED_LENGTH:
            _refuse_size()
        return value


class _GenerationTag(jinja2.ext.Extension):
    """Lets through the `{% generation %}` blocks with which some templates mark replies."""

    tags = {"generation"}  # noqa: RUF012  (Jinja declares it so)

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _guarded(expression: nodes.Node) -> nodes.Filter:
    return nodes.Filter(expression, _GUARD, [], [], None, None, lineno=expression.lineno)


def _refuse_size() -> NoReturn:
    raise SecurityError(
        f"it makes more than the limit of {limits.MAX_RENDERED_LENGTH:,} characters"
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **style: Any) -> str:
    # Jinja's own filter sorts keys and escapes for HTML.
    return json.dumps(value, ensure_ascii=ensure_ascii, **style)
