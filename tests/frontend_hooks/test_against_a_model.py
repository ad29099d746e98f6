"""Random adding, removing, copying and calling agrees with plain lists of hooks."""

import copy
import dataclasses
import pickle

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from frontend_hooks import list_hooks, remove_hooks, setup_post_hook_on_method, setup_pre_hook_on_method

ATTRS = ["run", "__call__", "static", "own"]


def echo(trace):
    return (*trace, "method")


class Subject:
    def __init__(self):
        self.name = 0
        self.own = echo

    def run(self, trace):
        return (*trace, "method", self.name)

    __call__ = run
    static = staticmethod(echo)


@dataclasses.dataclass(frozen=True)
class Mark:
    """A hook that adds its number, and the name of the object that it was given, to the trace."""

    attr: str
    kind: str
    number: int

    def __call__(self, obj, args, kwargs, *result):
        mark = (self.number, obj.name)
        return (*result[0], mark) if result else (((*args[0], mark),), kwargs)


class Hooks(RuleBasedStateMachine):
    objects = Bundle("objects")
    handles = Bundle("handles")

    def __init__(self):
        super().__init__()
        self.subjects, self.model, self.count = [], [], 0

    def keep(self, obj, marks):
        obj.name = len(self.subjects)
        self.subjects.append(obj)
        self.model.append(list(marks))
        return obj.name

    @initialize(target=objects)
    def first(self):
        return self.keep(Subject(), [])

    @rule(target=objects, i=objects, how=st.sampled_from(["copy", "deepcopy", "pickle", "sibling"]))
    def clone(self, i, how):
        obj = self.subjects[i]
        if how == "sibling":
            return self.keep(type(obj)(), [])
        clone = pickle.loads(pickle.dumps(obj)) if how == "pickle" else getattr(copy, how)(obj)
        return self.keep(clone, self.model[i])

    @rule(target=handles, i=objects, attr=st.sampled_from(ATTRS), post=st.booleans(), prepend=st.booleans())
    def add(self, i, attr, post, prepend):
        self.count += 1
        mark = Mark(attr, "post" if post else "pre", self.count)
        self.model[i].insert(0 if prepend else len(self.model[i]), mark)
        setup = setup_post_hook_on_method if post else setup_pre_hook_on_method
        return i, mark, setup(self.subjects[i], attr, mark, prepend=prepend)

    @rule(added=handles)
    def remove(self, added):
        i, mark, handle = added
        handle.remove()
        self.model[i] = [other for other in self.model[i] if other != mark]

    @rule(i=objects, attr=st.sampled_from([None, *ATTRS]))
    def remove_all(self, i, attr):
        kept = [mark for mark in self.model[i] if attr not in (None, mark.attr)]
        assert remove_hooks(self.subjects[i], attr) == len(self.model[i]) - len(kept)
        self.model[i] = kept

    @invariant()
    def calls_agree(self):
        for i, (obj, marks) in enumerate(zip(self.subjects, self.model, strict=True)):
            assert (type(obj) is Subject) == (not marks)
            assert vars(obj) == {"name": i, "own": echo}
            for attr in ATTRS:
                pre, post = ([m for m in marks if (m.attr, m.kind) == (attr, kind)] for kind in ("pre", "post"))
                middle = ("method", i) if attr in ("run", "__call__") else ("method",)
                result = obj(()) if attr == "__call__" else getattr(obj, attr)(())
                assert result == (*((m.number, i) for m in pre), *middle, *((m.number, i) for m in post))
                assert [info.hook for info in list_hooks(obj, attr)] == pre + post


TestHooks = seed(20240)(Hooks).TestCase
TestHooks.settings = settings(max_examples=40, stateful_step_count=30, deadline=None, database=None)
