"""capture() on a framework that is not torch."""

import copy
import pickle

import pytest

from frontend_hooks import capture, list_hooks, register_forward_hook
from tests.frontend_hooks.samples import plus1


class Layer:
    def __init__(self, **children):
        self.children = children

    def named_modules(self, prefix=""):
        yield prefix, self
        for name, child in self.children.items():
            yield from child.named_modules(f"{prefix}.{name}".lstrip("."))

    def __call__(self, x, step=1):
        for child in self.children.values():
            x = child(x, step=step)
        return x + step


@pytest.fixture
def root():
    return Layer(a=Layer(mlp=Layer(), norm=Layer()), b=Layer(mlp=Layer()))


def hooked(root):
    return [name for name, module in root.named_modules() if list_hooks(module)]


def test_every_call_of_each_match_is_recorded_once(root):
    with capture(root, "*.mlp", "b*") as record:
        assert (root(0), root(10)) == (6, 16)
    root(20)
    assert dict(record) == record.outputs == {"a.mlp": [1, 11], "b": [5, 15], "b.mlp": [4, 14]}
    assert repr(record) == "<Capture, calls: {'a.mlp': 2, 'b': 2, 'b.mlp': 2}>"
    assert hooked(root) == []


def test_inputs_on_request(root):
    with capture(root, "", "a.norm", inputs=True, transform=str) as record, capture(root, "b") as plain:
        assert root(0, step=2) == 12
    assert record.inputs == {"": [(("0",), {"step": "2"})], "a.norm": [(("2",), {"step": "2"})]}
    assert (record.inputs[""][0].args, record.outputs, plain["b"]) == (("0",), {"": ["12"], "a.norm": ["4"]}, [10])
    with pytest.raises(AttributeError, match="inputs=True"):
        plain.inputs


def test_other_hooks_are_seen_and_outlive_an_error(root):
    register_forward_hook(root.children["b"], plus1)
    with pytest.raises(TypeError), capture(root, "*") as record:
        root(0)
        root(None)
    assert (record["b"], hooked(root)) == ([6], ["b"])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda obj: pickle.loads(pickle.dumps(obj))])
def test_a_copy_made_in_the_block_is_not_recorded(root, clone):
    register_forward_hook(root, plus1)
    with capture(root, "*") as record:
        other = clone(root)
        assert other(0) == 7
    assert (record["a"], hooked(other), len(list_hooks(other))) == ([], [""], 1)


def test_a_name_with_brackets_matches_itself():
    root = Layer(**{"layers[0]": Layer()})
    with capture(root, "layers[0]") as record:
        root(0)
    assert dict(record) == {"layers[0]": [1]}


@pytest.mark.parametrize(
    ("patterns", "error", "message"),
    [
        (("a", "a.nrom"), ValueError, "'a.nrom' matches no callable module of Layer. The nearest names are 'a.norm'"),
        (("A",), ValueError, "'A' matches no"),
        ((), ValueError, "at least one name pattern"),
        ((["a", "b"],), TypeError, "an argument of its own"),
    ],
)
def test_bad_patterns(root, patterns, error, message):
    with pytest.raises(error, match=message):
        capture(root, *patterns)
    assert hooked(root) == []


def test_bad_root_or_transform(root):
    with pytest.raises(TypeError, match=r"named_modules\(\), and dict has none"):
        capture({}, "*")
    with pytest.raises(TypeError, match="transform must be callable"):
        capture(root, "*", transform=True)


def test_module_that_cannot_be_hooked_leaves_the_others_unhooked(root):
    class Holder:
        def named_modules(self):
            return [("root", root), ("builtin", abs)]

    with pytest.raises(TypeError, match="built-in") as caught, capture(Holder(), "*"):
        pass
    assert "'builtin'" in str(caught.value)
    assert hooked(root) == []
