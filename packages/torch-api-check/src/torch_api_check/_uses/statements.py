"""Visits statements to find uses of torch, binding variables and entering scopes on the way."""

import ast
import builtins
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

from .._data.api import INSTANCE
from .._names.meanings import Meaning, OwnModule, TorchName
from .._source.scopes import Function, Module, decorator_names, is_main_test
from .annotations import AnnotationWalk
from .bindings import ARGUMENT, IMPORTED, VERSION, Bindings, Class, Instance, Value, agreed
from .expressions import visits
from .lookups import Lookups
from .records import Kind, Use

_LEAVES_THE_BLOCK = (ast.Return, ast.Raise, ast.Continue, ast.Break)
_HAS_NO_OBJECT = {"staticmethod", "classmethod"}
_TAKES_THE_CLASS = {"__new__", "__init_subclass__", "__class_getitem__"}


def _pairs_up(target: ast.expr, value: ast.Tuple) -> TypeGuard[ast.Tuple]:
    """Return whether `target` and `value` are both tuples without a starred item, as in ``a, b = c, d``."""
    return type(target) is ast.Tuple and not any(type(each) is ast.Starred for each in (*target.elts, *value.elts))


class _Postponed(NamedTuple):
    """A function whose body has not been visited yet.

    The body is visited after the enclosing scope, so that it sees the final values of that scope's variables.
    """

    node: Function
    outer: Bindings
    cls: Class | None
    parameters: dict[str, Value]
    imports: dict[str, Value]
    """In a notebook, the torch names at the time of the definition. A later cell may reuse their variables."""


class Walk(AnnotationWalk):
    """Visits a whole module on construction, and stores the results in `uses`, `checks` and `overrides`."""

    def __init__(self, module: Module, lookups: Lookups) -> None:
        super().__init__(lookups)
        self._around_class: Bindings | None = None
        """While a class's body is visited, this is the enclosing scope, whose variables the class's methods see."""
        self.overrides: list[Use] = []
        """The methods that override a torch method that gained a parameter. Each `Use.node` is the method's ``def``."""
        self._in_function = False
        self._is_notebook = bool(module.text.origins)
        self._functions: deque[_Postponed] = deque()

        self._block(module.scope.node.body)
        # A function may bind a global to torch, with `global torch` and then `import torch`.
        for name in module.reassigned_globals:
            if meaning := lookups.global_from_torch(name):
                self._scope.bind(name, meaning)
        self._in_function = True
        while self._functions:
            node, outer, self._class, parameters, imports = self._functions.popleft()
            self._scope = Bindings(outer.values | imports if imports else outer.values)
            self._scope.values.update(parameters)
            self._block(node.body)

    def _branches(self, node: ast.stmt, *blocks: Sequence[ast.AST]) -> None:
        """Visit the `blocks` of `node`, of which only one runs, and merge the variables that they bind.

        A block that ends in ``return``, ``raise``, ``continue`` or ``break`` is left out of the merge.
        """
        scope, outcomes = self._scope, []
        length = len(scope.history)
        for block in blocks:
            self._block(block)
            changed = scope.undo(length)
            if not (block and isinstance(block[-1], _LEAVES_THE_BLOCK)):
                outcomes.append(changed)
        for name in {name for changed in outcomes for name in changed}:
            values = [changed.get(name, scope.values[name]) for changed in outcomes]
            value = agreed(values)
            if type(value) is not TorchName and TorchName in map(type, values):
                value = self._lookups.torch_import(name, node) or value
            scope.bind(name, value)

    @visits(ast.If, ast.While)
    def _if(self, node: ast.If | ast.While) -> None:
        self._test(node.test, node)
        if not is_main_test(node.test):
            self._branches(
                node, [*self._narrowed(node.test, True), *node.body], [*self._narrowed(node.test, False), *node.orelse]
            )
            return
        # The `__main__` block may reassign a name that was imported from torch. Restore such names afterwards, because
        # the module's functions still see them when the module is imported.
        imports = self._scope.torch_names()
        self._branches(node, node.body, node.orelse)
        self._scope.values.update(imports)

    @visits(ast.Assert)
    def _assert(self, node: ast.Assert) -> None:
        self._test(node.test, node)
        if node.msg:
            self._value(node.msg)
        self._assume(node.test, True)

    @visits(ast.For, ast.AsyncFor)
    def _for(self, node: ast.For | ast.AsyncFor) -> None:
        self._bind(node.target, ARGUMENT if self._computed(node.iter) is ARGUMENT else None)
        self._branches(node, node.body, node.orelse)

    @visits(ast.Try, getattr(ast, "TryStar", None))
    def _try(self, node: ast.Try) -> None:
        handlers = ([handler, *handler.body] for handler in node.handlers)
        self._branches(node, [*node.body, *node.orelse], *handlers)
        self._block(node.finalbody)

    @visits(ast.ExceptHandler)
    def _handler(self, node: ast.ExceptHandler) -> None:
        # Python evaluates the handler's type only after an exception. Check it anyway, since a missing name there would
        # hide the real error.
        if node.type:
            self._value(node.type)
        if node.name:
            self._scope.bind(node.name, None)

    @visits(ast.Match)
    def _match(self, node: ast.Match) -> None:
        self._value(node.subject)
        self._branches(node, [], *([case.pattern, *filter(None, [case.guard]), *case.body] for case in node.cases))

    @visits(ast.MatchAs, ast.MatchStar)
    def _capture(self, node: ast.MatchAs | ast.MatchStar) -> None:
        self._children(node)
        if node.name:
            self._scope.bind(node.name, None)

    def _computed(self, node: ast.expr) -> Value:
        """Visit `node`, and return what is known about a variable to which it is assigned."""
        hints, arguments = self._hints, self._arguments
        if (value := self._value(node)) is not None:
            return value
        return ARGUMENT if self._arguments != arguments else VERSION if self._hints != hints else None

    @visits(ast.Assign)
    def _assign(self, node: ast.Assign) -> None:
        targets, given = node.targets, node.value
        if type(given) is ast.Tuple and len(targets) == 1 and _pairs_up(targets[0], given):
            for target, each in zip(targets[0].elts, list(map(self._computed, given.elts)), strict=False):
                self._bind(target, each)
            return
        value = self._computed(given)
        for target in targets:
            self._bind(target, value)
            if value is VERSION and self._around_class and self._class and type(target) is ast.Name:
                self._class.attributes[target.id] = value
        if type(given) is ast.Call and type(value) is not TorchName and self._may_import_torch(given):
            for name, module in self._lookups.loaded_by(node).items():
                self._scope.bind(name, module)

    def _may_import_torch(self, call: ast.Call) -> bool:
        """Return whether `call` may import torch for its caller. This quick test spares most calls a lookup."""
        if call.args:
            return any(type(each) is ast.Constant and each.value == "torch" for each in call.args)
        first = call.func.value if type(call.func) is ast.Attribute else call.func
        owner = self._scope.values.get(first.id) if type(first) is ast.Name else None
        return type(owner) is OwnModule or (owner in (IMPORTED, VERSION) and (first is call.func or owner is IMPORTED))

    @visits(ast.AnnAssign)
    def _annotated_assign(self, node: ast.AnnAssign) -> None:
        declared = self._annotation(node.annotation, evaluated=not self._in_function or bool(self._around_class))
        value = self._computed(node.value) if node.value else None
        if node.value or not self._around_class:
            self._bind(node.target, value if value is VERSION else declared or value)
        elif self._class and isinstance(node.target, ast.Name):
            self._class.attributes[node.target.id] = declared

    @visits(ast.Import)
    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            if isinstance(value := self._lookups.imported(node, alias), TorchName):
                self.uses.append(Use(tuple(alias.name.split(".")), 1, alias, Kind.IMPORT))
            self._scope.bind(alias.asname or alias.name.partition(".")[0], value)

    @visits(ast.ImportFrom)
    def _import_from(self, node: ast.ImportFrom) -> None:
        source = self._lookups.source_of(node)
        for alias in node.names:
            if alias.name == "*":
                self._import_everything(node, source)
                continue
            if isinstance(source, TorchName):
                self.uses.append(Use((*source.name, alias.name), 1, alias, Kind.FROM_IMPORT))
            self._lazy_annotations |= node.module == "__future__" and alias.name == "annotations"
            self._scope.bind(alias.asname or alias.name, self._lookups.member(source, alias.name, node))

    def _import_everything(self, node: ast.ImportFrom, source: Meaning) -> None:
        if isinstance(source, OwnModule):
            self._has_star_import = True
            self._scope.restore(self._lookups.replaced_by(source, self._scope.torch_names()))
        elif isinstance(source, TorchName):
            self.uses.append(Use(source.name, 1, node.names[0], Kind.IMPORT))
            # The database does not record `__all__`, so the import may not bind every public name. Leave builtins and
            # existing variables as they are.
            for member in self._lookups.public_members(source.name) - self._scope.values.keys() - set(dir(builtins)):
                self._scope.bind(member, TorchName((*source.name, member), node))

    @visits(ast.FunctionDef, ast.AsyncFunctionDef)
    def _function(self, node: Function) -> None:
        self._block(node.decorator_list)
        given = node.args
        self._block([*given.defaults, *filter(None, given.kw_defaults)])
        parameters: dict[str, Value] = {}
        for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs):
            parameters[argument.arg] = (argument.annotation and self._annotation(argument.annotation)) or ARGUMENT
        for rest in filter(None, (given.vararg, given.kwarg)):
            parameters[rest.arg] = ARGUMENT
            if rest.annotation:
                self._annotation(rest.annotation)
        if node.returns:
            self._annotation(node.returns)
        if (
            self._around_class
            and self._class
            and parameters
            and not decorator_names(node) & _HAS_NO_OBJECT
            and node.name not in _TAKES_THE_CLASS
        ):
            parameters[next(iter(parameters))] = Instance(self._class)
            if base := self._lookups.overridden(self._class, node.name):
                self.overrides.append(Use((*base, INSTANCE, node.name), len(base), node))
        outer = self._around_class or self._scope
        imports = outer.torch_names() if self._is_notebook and not self._in_function else {}
        self._functions.append(_Postponed(node, outer, self._class, parameters, imports))
        self._scope.bind(node.name, VERSION)

    @visits(ast.ClassDef)
    def _class_definition(self, node: ast.ClassDef) -> None:
        self._block([*node.decorator_list, *node.keywords])
        cls = Class(node)
        for written in node.bases:
            if isinstance(written, ast.Subscript):  # as in Sampler[int]
                self._value(written.slice)
                written = written.value
            base = self._value(written)
            if base is IMPORTED:
                cls.base = cls.base or self._lookups.imported_base(written)
            elif isinstance(base, (TorchName, Class)):
                cls.base = cls.base or (base.name if isinstance(base, TorchName) else base.base)
        outer = self._scope, self._class, self._around_class
        self._scope, self._class, self._around_class = (
            Bindings(self._scope.values),
            cls,
            self._around_class or self._scope,
        )
        self._block(node.body)
        self._scope, self._class, self._around_class = outer
        self._scope.bind(node.name, cls)

    @visits(ast.withitem)
    def _with_item(self, node: ast.withitem) -> None:
        self._value(node.context_expr)
        if node.optional_vars:
            self._bind(node.optional_vars, None)
