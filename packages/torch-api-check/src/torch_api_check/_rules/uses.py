"""One walk over a file, which finds its uses of torch and the expressions that may be version checks.

This is the only code that visits every node of every file, so it does little at each: it follows imports, assignments
and annotations within the file, and leaves all other questions to the rules.
"""

import ast
import builtins
import enum
import functools
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._data.api import INSTANCE, Name
from .._source.scopes import Function, Module
from .bindings import Bindings, Class, Instance, Other, Torch, Value, agreed

_TENSOR = Torch(("torch", "Tensor", INSTANCE))
_MAKES_A_TENSOR = re.compile(
    r"(as_)?tensor|from_numpy|arange|linspace|eye|cat|stack|(zeros|ones|empty|full|rand(n|int|perm)?)(_like)?"
)
_KEEPS_A_TENSOR = {"to", "cpu", "cuda", "float", "half", "long", "bool", "detach", "clone", "contiguous", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose", "permute", "expand", "abs", "sum", "mean"}  # fmt: skip
# Following every name into the module that defines it would mean parsing most of a project to check one file.
_SOUNDS_LIKE_A_VERSION = re.compile(
    r"(?i:version|torch|^_*pt_?\d)|^_*[A-Z][A-Z\d_]+$|^_*(is|has|can|use|supports?|at)_|_(available|supported)$"
)
_TYPE_IN_A_STRING = re.compile(r"(?:Optional\[)?([A-Za-z_]\w*(?:\.\w+)*)\]?(?: *\| *None)?")
_NO_NODES = {"ctx", "op", "ops", "kind", "type_comment", "conversion", "is_async", "str"}
_LEAVES_THE_BLOCK = (ast.Return, ast.Raise, ast.Continue, ast.Break)


class Kind(enum.Enum):
    """How a name is used. The value is the exception that its absence raises."""

    READ = "AttributeError"
    FROM_IMPORT = "ImportError"
    IMPORT = "ModuleNotFoundError"
    ASSIGNED = "assigned"
    NEVER_EVALUATED = "never evaluated"


class Use(NamedTuple):
    name: Name
    known: int
    """How many parts of `name` an earlier use has covered, such as the import of ``nn`` for ``nn.Linear``."""
    node: ast.expr | ast.stmt | ast.alias
    kind: Kind = Kind.READ
    call: ast.Call | None = None
    origin: ast.stmt | None = None
    """The import that the name comes from."""


class Check(NamedTuple):
    node: ast.expr
    decides: ast.AST | None
    """The statement or conditional expression whose test it is, or is a part of."""


class Lookups(Protocol):
    """The questions that the file alone cannot answer."""

    def reexported(self, node: ast.ImportFrom, name: str) -> Name | None: ...
    def public_members(self, module: Name) -> set[str]: ...
    def inherited(self, cls: Class, member: str, *, through_super: bool) -> Name | None: ...


@functools.cache
def _sounds_like_a_version(name: str) -> bool:
    return bool(_SOUNDS_LIKE_A_VERSION.search(name))


@functools.cache
def _child_fields(kind: type[ast.AST]) -> tuple[str, ...]:
    return tuple(name for name in kind._fields if name not in _NO_NODES)


class Walk:
    def __init__(self, module: Module, lookups: Lookups) -> None:
        self.uses: list[Use] = []
        self.checks: list[Check] = []
        self._module, self._lookups = module, lookups
        self._scope = Bindings({})
        self._class: Class | None = None
        """The class whose body or method is being walked."""
        self._around_class: Bindings | None = None
        """While a class's body is walked, the scope that its methods see."""
        self._in_function = False
        self._lazy_annotations = False
        self._kind = Kind.READ
        self._hints = 0
        """Counts the signs of torch's version. An expression during which it rises may be a check."""
        # A function runs after the scope around it, and sees that scope's final values.
        self._functions: deque[tuple[Function, Bindings, Class | None, bool, dict[str, Value]]] = deque()

        self._block(module.scope.node.body)
        self._in_function = True
        while self._functions:
            node, outer, self._class, is_method, parameters = self._functions.popleft()
            self._scope = Bindings(outer.values)
            self._scope.values.update(parameters)
            if is_method and self._class and parameters and next(iter(parameters)) == "self":
                self._scope.values["self"] = Instance(self._class)
            self._block(node.body)

    # Statements

    def _block(self, body: Sequence[ast.AST]) -> None:
        for node in body:
            _VISITORS.get(type(node), Walk._children)(self, node)

    def _children(self, node: ast.AST) -> None:
        for name in _child_fields(type(node)):
            child = getattr(node, name, None)
            for item in child if type(child) is list else (child,):
                if isinstance(item, ast.AST):
                    _VISITORS.get(type(item), Walk._children)(self, item)

    def _branches(self, *blocks: Sequence[ast.AST]) -> None:
        """Walk blocks of which one runs."""
        scope, outcomes = self._scope, []
        length = len(scope.history)
        for block in blocks:
            self._block(block)
            changed = scope.undo(length)
            if not (block and isinstance(block[-1], _LEAVES_THE_BLOCK)):
                outcomes.append(changed)
        if any(outcomes):
            scope.merge(outcomes)

    def _if(self, node: ast.If | ast.While) -> None:
        self._test(node.test, node)
        self._branches(node.body, node.orelse)

    def _assert(self, node: ast.Assert) -> None:
        self._test(node.test, node)
        if node.msg:
            self._value(node.msg)

    def _for(self, node: ast.For | ast.AsyncFor) -> None:
        self._value(node.iter)
        self._bind(node.target, None)
        self._branches(node.body, node.orelse)

    def _try(self, node: ast.Try) -> None:
        self._branches([*node.body, *node.orelse], *([handler, *handler.body] for handler in node.handlers))
        self._block(node.finalbody)

    def _handler(self, node: ast.ExceptHandler) -> None:
        # The type is evaluated only once something has been raised, but then its absence hides the real error.
        if node.type:
            self._value(node.type)
        if node.name:
            self._scope.bind(node.name, None)

    def _match(self, node: ast.Match) -> None:
        self._value(node.subject)
        self._branches([], *([case.pattern, *filter(None, [case.guard]), *case.body] for case in node.cases))

    def _capture(self, node: ast.MatchAs | ast.MatchStar) -> None:
        self._children(node)
        if node.name:
            self._scope.bind(node.name, None)

    def _assign(self, node: ast.Assign) -> None:
        hints = self._hints
        value = self._value(node.value)
        if value is None and self._hints != hints:
            value = Other.VERSION
        for target in node.targets:
            self._bind(target, value)

    def _annotated_assign(self, node: ast.AnnAssign) -> None:
        declared = self._annotation(node.annotation, evaluated=not self._in_function or bool(self._around_class))
        hints = self._hints
        value = self._value(node.value) if node.value else None
        if node.value or not self._around_class:
            self._bind(node.target, Other.VERSION if self._hints != hints else declared or value)
        elif self._class and isinstance(node.target, ast.Name):
            self._class.attributes[node.target.id] = declared

    def _bind(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._scope.bind(target.id, value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            for element in target.elts:
                self._bind(element, value if value is Other.VERSION else None)
        elif isinstance(target, ast.Starred):
            self._bind(target.value, None)
        elif isinstance(target, ast.Attribute):
            owner = self._value(target.value)
            if isinstance(owner, Instance):
                known = owner.cls.attributes
                known[target.attr] = agreed([known[target.attr], value]) if target.attr in known else value
            elif isinstance(owner, Torch):
                self.uses.append(
                    Use((*owner.name, target.attr), len(owner.name), target, Kind.ASSIGNED, None, owner.origin)
                )
        else:
            self._value(target)

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            name = tuple(alias.name.split("."))
            if name[0] == "torch":
                self.uses.append(Use(name, 1, alias, Kind.IMPORT))
                self._scope.bind(alias.asname or "torch", Torch(name if alias.asname else name[:1], node))
            else:
                self._scope.bind(alias.asname or name[0], Other.IMPORTED)

    def _import_from(self, node: ast.ImportFrom) -> None:
        module = tuple((node.module or "").split("."))
        is_torch = module[0] == "torch" and not node.level
        for alias in node.names:
            value: Value = Other.VERSION if _sounds_like_a_version(alias.name) else Other.IMPORTED
            if is_torch and alias.name == "*":
                self.uses.append(Use(module, 1, alias, Kind.IMPORT))
                # The database lacks `__all__`, so a name that has another meaning is left with that.
                for member in self._lookups.public_members(module) - self._scope.values.keys() - set(dir(builtins)):
                    self._scope.bind(member, Torch((*module, member), node))
            elif is_torch:
                self.uses.append(Use((*module, alias.name), 1, alias, Kind.FROM_IMPORT))
                value = Other.VERSION if alias.name == "__version__" else Torch((*module, alias.name), node)
            elif module == ("__future__",):
                self._lazy_annotations |= alias.name == "annotations"
            elif name := self._lookups.reexported(node, alias.name):
                value = Torch(name, node)
            self._scope.bind(alias.asname or alias.name, value)

    def _function(self, node: Function) -> None:
        self._block(node.decorator_list)
        given = node.args
        self._block([*given.defaults, *filter(None, given.kw_defaults)])
        parameters: dict[str, Value] = {}
        for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs):
            parameters[argument.arg] = argument.annotation and self._annotation(argument.annotation)
        for rest in filter(None, (given.vararg, given.kwarg)):
            parameters[rest.arg] = None
            if rest.annotation:
                self._annotation(rest.annotation)
        if node.returns:
            self._annotation(node.returns)
        self._functions.append(
            (node, self._around_class or self._scope, self._class, bool(self._around_class), parameters)
        )
        is_short = (node.end_lineno or 0) - node.lineno < 15 and not self._around_class
        tells = _sounds_like_a_version(node.name) or (is_short and "version" in self._module.lines_of(node))
        self._scope.bind(node.name, Other.VERSION if tells else None)

    def _class_definition(self, node: ast.ClassDef) -> None:
        self._block([*node.decorator_list, *node.keywords])
        cls = Class(node)
        for base in [self._value(base) for base in node.bases]:
            cls.base = cls.base or (
                base.name if isinstance(base, Torch) else base.base if isinstance(base, Class) else None
            )
        outer = self._scope, self._class, self._around_class
        self._scope, self._class, self._around_class = (
            Bindings(self._scope.values),
            cls,
            self._around_class or self._scope,
        )
        self._block(node.body)
        self._scope, self._class, self._around_class = outer
        self._scope.bind(node.name, cls)

    # Annotations

    def _annotation(self, node: ast.expr, *, evaluated: bool = True) -> Value:
        """What a variable with this annotation is."""
        self._kind = Kind.READ if evaluated and not self._lazy_annotations else Kind.NEVER_EVALUATED
        value = self._type(node)
        self._kind = Kind.READ
        return None if value is Other.PLACEHOLDER else value

    def _type(self, node: ast.expr) -> Value:
        if isinstance(node, ast.BinOp):
            return agreed([self._type(node.left), self._type(node.right)])
        if isinstance(node, ast.Subscript):
            self._value(node.value)
            generic = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
            parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            if generic in ("Literal", "Annotated"):  # Their strings are not types.
                self._block(parts)
                return None
            types = [self._type(part) for part in parts]
            return agreed(types) if generic in ("Optional", "Union") else None
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            match = _TYPE_IN_A_STRING.fullmatch(node.value)
            first, *rest = match[1].split(".") if match else [""]
            value = self._scope.values.get(first)
            if isinstance(value, Torch) and rest:
                self.uses.append(Use((*value.name, *rest), len(value.name), node, Kind.NEVER_EVALUATED))
                return Torch((*value.name, *rest, INSTANCE))
            return None if rest or value is Other.IMPORTED else self._instance_of(value, node)
        return self._instance_of(self._value(node), node)

    @staticmethod
    def _instance_of(value: Value, node: ast.expr) -> Value:
        if isinstance(value, Torch):
            return None if value.name[-1] == INSTANCE else Torch((*value.name, INSTANCE))
        if isinstance(value, Class):
            return Instance(value)
        if (
            value is Other.IMPORTED
            and (getattr(node, "id", None) or getattr(node, "attr", "")).lstrip("_")[:1].isupper()
        ):
            return Instance(Class(node))
        return value if value is Other.PLACEHOLDER and isinstance(node, ast.Constant) else None

    # Expressions

    def _value(self, node: ast.AST) -> Value:
        value: Value = _VISITORS.get(type(node), Walk._children)(self, node)
        return value

    def _constant(self, node: ast.Constant) -> Value:
        if node.value == "torch":  # as in version("torch")
            self._hints += 1
        return Other.PLACEHOLDER if node.value is None else None

    def _name(self, node: ast.Name) -> Value:
        value = self._scope.values.get(node.id)
        if value is Other.VERSION:
            self._hints += 1
        return value

    def _attribute(self, node: ast.Attribute, call: ast.Call | None = None) -> Value:
        members, first = [node.attr], node.value
        while isinstance(first, ast.Attribute):
            members.append(first.attr)
            first = first.value
        owner = self._value(first)
        through_super = isinstance(first, ast.Call) and getattr(first.func, "id", "") == "super" and not first.args
        if through_super and self._class:
            owner = Instance(self._class)
        if owner is None:
            return None
        if isinstance(owner, Instance):
            if members[-1] in owner.cls.attributes and not through_super:
                owner = owner.cls.attributes[members.pop()]
                self._hints += owner is Other.VERSION
            else:
                base = self._lookups.inherited(owner.cls, members[-1], through_super=through_super)
                owner = Torch((*base, INSTANCE)) if base else None
        if isinstance(owner, Torch):
            if "__version__" in members:
                self._hints += 1
                return Other.VERSION
            name = (*owner.name, *reversed(members))
            if members or call:
                self.uses.append(Use(name, len(owner.name), node, self._kind, call, owner.origin))
            return Torch(name, owner.origin)
        if owner is Other.IMPORTED and any(map(_sounds_like_a_version, members)):
            self._hints += 1
            return Other.VERSION
        return owner if owner is Other.IMPORTED or owner is Other.VERSION or not members else None

    def _call(self, node: ast.Call) -> Value:
        hints, function = self._hints, node.func
        if isinstance(function, ast.Attribute):
            callee, called = self._attribute(function, node), function.attr
        else:
            callee, called = self._value(function), getattr(function, "id", "")
            if isinstance(callee, Torch):
                self.uses.append(Use(callee.name, len(callee.name), function, self._kind, node, callee.origin))
        values = [self._value(argument) for argument in node.args]
        for keyword in node.keywords:
            if keyword.arg == "condition":
                self._test(keyword.value, None)
            else:
                self._value(keyword.value)

        if called in ("skipif", "skipIf", "skipUnless") and node.args and self._hints != hints:
            self.checks.append(Check(node.args[0], None))
        elif called in ("hasattr", "getattr", "import_module") and node.args:
            if (named := self._named_by_a_string(node, called, values[0])) is not None:
                return named
        if self._hints != hints:
            if called == "startswith" or (callee is Other.VERSION and node.args):
                self.checks.append(Check(node, None))
            return None
        if isinstance(callee, Torch) and len(callee.name) == 2 and _MAKES_A_TENSOR.fullmatch(callee.name[1]):
            return _TENSOR
        if isinstance(callee, Torch) and callee.name[:-1] == _TENSOR.name and callee.name[-1] in _KEEPS_A_TENSOR:
            return _TENSOR
        return callee and self._instance_of(callee, function)

    def _named_by_a_string(self, node: ast.Call, called: str, owner: Value) -> Value:
        text = getattr(node.args[-1], "value", None)
        if not isinstance(text, str):
            return None
        if called == "import_module" and len(node.args) == 1 and text.partition(".")[0] == "torch":
            self.uses.append(Use(tuple(text.split(".")), 1, node, Kind.IMPORT))
            return Torch(tuple(text.split(".")))
        if isinstance(owner, Torch) and len(node.args) == 2 and text.isidentifier():
            if called == "getattr" and text != "__version__":
                self.uses.append(Use((*owner.name, text), len(owner.name), node, self._kind, None, owner.origin))
                return Torch((*owner.name, text), owner.origin)
            self._hints += 1
        return None

    def _test(self, node: ast.expr, decides: ast.AST | None) -> None:
        """Walk an expression whose truth is asked for."""
        hints = self._hints
        if isinstance(node, ast.UnaryOp):
            self._test(node.operand, decides)
        elif isinstance(node, ast.BoolOp):
            self._boolean(node, decides)
        else:
            self._value(node)
            if self._hints != hints:
                self.checks.append(Check(node, decides))

    def _boolean(self, node: ast.BoolOp, decides: ast.AST | None = None) -> None:
        hints = self._hints
        for operand in node.values:
            self._test(operand, decides)
        if self._hints != hints:
            self.checks.append(Check(node, decides))

    def _compare(self, node: ast.Compare) -> None:
        hints = self._hints
        self._value(node.left)
        self._block(node.comparators)
        if self._hints != hints:
            self.checks.append(Check(node, None))

    def _conditional(self, node: ast.IfExp) -> Value:
        self._test(node.test, node)
        return agreed([self._value(node.body), self._value(node.orelse)])

    def _named(self, node: ast.NamedExpr) -> Value:
        self._bind(node.target, value := self._value(node.value))
        return value

    def _with_item(self, node: ast.withitem) -> None:
        self._value(node.context_expr)
        if node.optional_vars:
            self._bind(node.optional_vars, None)

    def _lambda(self, node: ast.Lambda) -> None:
        given, length = node.args, len(self._scope.history)
        self._block([*given.defaults, *filter(None, given.kw_defaults)])
        for argument in filter(None, (*given.posonlyargs, *given.args, *given.kwonlyargs, given.vararg, given.kwarg)):
            self._scope.bind(argument.arg, None)
        self._value(node.body)
        self._scope.undo(length)

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> None:
        length = len(self._scope.history)
        for loop in node.generators:
            self._value(loop.iter)
            self._bind(loop.target, None)
            for test in loop.ifs:
                self._test(test, None)
        self._block(list(filter(None, [node.key, node.value])) if isinstance(node, ast.DictComp) else [node.elt])
        self._scope.undo(length)

    def _type_alias(self, node: Any) -> None:
        self._annotation(node.value, evaluated=False)


_VISITORS: dict[type | None, Callable[[Walk, Any], Any]] = {
    ast.Name: Walk._name,
    ast.Constant: Walk._constant,
    ast.Attribute: Walk._attribute,
    ast.Call: Walk._call,
    ast.Compare: Walk._compare,
    ast.BoolOp: Walk._boolean,
    ast.IfExp: Walk._conditional,
    ast.NamedExpr: Walk._named,
    ast.Lambda: Walk._lambda,
    **dict.fromkeys([ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp], Walk._comprehension),
    ast.Assign: Walk._assign,
    ast.AnnAssign: Walk._annotated_assign,
    ast.Assert: Walk._assert,
    ast.Import: Walk._import,
    ast.ImportFrom: Walk._import_from,
    ast.ClassDef: Walk._class_definition,
    ast.withitem: Walk._with_item,
    ast.ExceptHandler: Walk._handler,
    ast.Match: Walk._match,
    **dict.fromkeys([ast.MatchAs, ast.MatchStar], Walk._capture),
    **dict.fromkeys([ast.If, ast.While], Walk._if),
    **dict.fromkeys([ast.For, ast.AsyncFor], Walk._for),
    **dict.fromkeys([ast.Try, getattr(ast, "TryStar", None)], Walk._try),
    **dict.fromkeys([ast.FunctionDef, ast.AsyncFunctionDef], Walk._function),
    getattr(ast, "TypeAlias", ast.TypeIgnore): Walk._type_alias,
}
