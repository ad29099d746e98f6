"""Visits annotations, which give the type of a variable and may never be evaluated at run time."""

import ast
import re
from typing import Any

from .._data.api import INSTANCE
from .._names.meanings import TorchName
from .._source.scopes import last_name
from .bindings import IMPORTED, PLACEHOLDER, Value, agreed
from .expressions import ExpressionWalk, visits
from .records import Kind, Use

_TYPE_IN_A_STRING = re.compile(r"(?:Optional\[)?([A-Za-z_]\w*(?:\.\w+)*)\]?(?: *\| *None)?")
_LOOSE_TYPES = {("torch", "Graph"), ("torch", "_C", "Graph"), ("torch", "Stream"), ("torch", "Event")}
"""Classes whose name in an annotation usually stands for another class, which has more methods.

An ONNX symbolic function is given a ``GraphContext`` and not a ``Graph``. A stream or an event is that of a device,
such as ``torch.cuda.Stream``. A method that the annotated class lacks is therefore listed as unchecked.
"""


class AnnotationWalk(ExpressionWalk):
    _lazy_annotations = False
    """True if the file has ``from __future__ import annotations``."""

    def _annotation(self, node: ast.expr, *, evaluated: bool = True) -> Value:
        """Visit the annotation `node`, and return what is known about a variable that has it."""
        self._kind = Kind.READ if evaluated and not self._lazy_annotations else Kind.NEVER_EVALUATED
        value = self._type(node)
        self._kind = Kind.READ
        if isinstance(value, TorchName) and value.name[:-1] in _LOOSE_TYPES:
            return TorchName(value.name, is_loose=True)
        return None if value is PLACEHOLDER else value

    def _type(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BinOp):
            return agreed([self._type(node.left), self._type(node.right)])
        if isinstance(node, ast.Subscript):
            self._value(node.value)
            generic = last_name(node.value)
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if generic in ("Literal", "Annotated"):  # Strings in these two are values, not type names.
                self._block(parts)
                return None
            types = [self._type(part) for part in parts]
            return agreed(types) if generic in ("Optional", "Union") else None
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            match = _TYPE_IN_A_STRING.fullmatch(node.value)
            first, *rest = match[1].split(".") if match else [""]
            value = self._scope.values.get(first)
            if isinstance(value, TorchName) and rest:
                self.uses.append(Use((*value.name, *rest), len(value.name), node, Kind.NEVER_EVALUATED))
                return TorchName((*value.name, *rest, INSTANCE))
            return None if rest or value is IMPORTED else self._instance_of(value, node)
        return self._instance_of(self._value(node), node)

    @visits(getattr(ast, "TypeAlias", None))
    def _type_alias(self, node: Any) -> None:
        self._annotation(node.value, evaluated=False)
