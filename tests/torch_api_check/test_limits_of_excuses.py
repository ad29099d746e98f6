"""Each reason to leave a use unchecked has look-alikes, which must not hide an error.

nn.Buffer and the keyword `enable_gqa` came in 2.5, and torch.jit.trace went in 2.16.
"""

import textwrap

import pytest

from torch_api_check import check

NEW = 'NEW = torch.__version__ >= "2.5"\n'


def test_a_test_for_the_name_that_no_condition_reads(expect):
    expect(
        """
        from . import compat
        def step():
            nn.Buffer  # missing-name 2.4
        def train(batch):
            if batch and not compat.HAS_CLIP:
                step()
        """,
        compat="HAS_BUFFER = hasattr(nn, 'Buffer')  # see step\nHAS_CLIP = hasattr(nn.utils, 'get_total_norm')",
    )


@pytest.mark.parametrize(
    "replacement",
    ["functools.partial(torch.save, pickle_protocol=4)", "forwarding", "torch.save.__wrapped__", "lambda *a, **k: 0"],
)
def test_a_replacement_that_does_not_name_the_argument(expect, replacement):
    expect(
        "torch.save(1, 'path', use_dill=True)  # missing-argument",
        patches=f"""
        import functools
        def forwarding(*arguments, **keywords): original(*arguments, **keywords)
        torch.save = {replacement}
        """,
    )


@pytest.mark.parametrize("replacement", ["popping", "wrap(torch.save)", "other_package.save"])
def test_a_replacement_that_may_take_the_argument(expect, replacement):
    expect(
        "torch.save(1, 'path', use_dill=True)  # unchecked",
        patches=f"""
        import other_package
        def popping(*arguments, **keywords): keywords.pop("use_dill")
        def wrap(original): return lambda *arguments, use_dill: original(*arguments)
        setattr(torch, "save", {replacement})
        """,
    )


def test_what_tests_set_up_excuses_no_other_code(expect):
    expect(
        """
        def attend(q, config):
            F.scaled_dot_product_attention(q, q, q, enable_gqa=True)  # missing-argument 2.4
            if config.fused:
                nn.Buffer  # missing-name 2.4
        """,
        test_main="""
        def test_attend(config):
            F.scaled_dot_product_attention = lambda q, k, v, enable_gqa: q
            config.fused = torch.__version__ >= "2.5"
        """,
    )


OTHER_OPTIONS = {
    "in an unrelated class": ("self.enabled", "class Compiler:\n    def __init__(self, on): self.enabled = on and NEW"),
    "torch's own flag": ("self.training", "def export(model):\n    if not NEW: model.training = False"),
    "torch's own attribute": ("x.grad is not None", "def clear(x):\n    if not NEW: x.grad = None"),
    "only ever switched on": ("x.fused", "def tune(config):\n    if NEW: config.fused = True"),
    "of the same name in another file": ("x.fused", "def tune(config): config.fused = NEW"),
    "a word with another source": (
        "x == 'cuda'",
        "def best(): return 'cuda' if NEW else 'cpu'\ndef run(x='cuda'): ...",
    ),
    "a word from torch": ("x.device.type == 'cuda'", "def best(): return 'cuda' if NEW else 'cpu'"),
}


@pytest.mark.parametrize(("test", "other"), OTHER_OPTIONS.values(), ids=OTHER_OPTIONS)
def test_an_option_is_not_matched_by_its_name(expect, test, other):
    source = f"""
        class Average(nn.Module):
            def update(self, x):
                if {test}:
                    nn.Buffer  # missing-name 2.4
    """
    expect(source, other=NEW + other)


def test_a_method_that_answers_for_one_feature_only(expect):
    expect("""
        NEW = torch.__version__ >= "2.5"
        class Model(nn.Module):
            def __init__(self):
                nn.Buffer  # missing-name 2.4
            def can_export(self): return NEW
            def needs_a_workaround(self): return not NEW
            @staticmethod
            def can_compile(): return NEW
            def export(self):
                nn.Buffer  # unchecked
            def fit(self):
                nn.Buffer  # missing-name 2.4
                torch.jit.trace  # missing-name 2.16
        def main(model):
            if model.can_export():
                model.export()
            if not model.needs_a_workaround():
                model.fit()
    """)


def test_a_name_in_a_function_that_is_named_after_a_device(expect):
    expect("""
        def to_cpu_or_tpu(without_xla):
            if without_xla:
                torch.matmull  # missing-name
    """)


def test_a_private_name_beside_an_unrelated_setattr(expect):
    expect("""
        def configure(target, key, value):
            setattr(target, "_" + key, value)
        torch._scaled_matmul  # missing-name
    """)


def test_a_mixin_without_a_constructor_takes_no_arguments(expect):
    expect("""
        class Logging: ...
        class Data(torch.utils.data.Dataset):
            def __init__(self, root):
                super().__init__(root)  # missing-argument
        class Logged(Data, Logging): ...
    """)


LOADERS = """
import importlib, logging
from ray.rllib.utils.framework import try_import_torch as try_import_torch
from tensorflow.python.util.lazy_loader import LazyLoader as Late
class Proxy:
    def __getattr__(self, name): return getattr(importlib.import_module(self.name), name)
def load(name):
    module = importlib.import_module(name)
    return module
def has(name):
    importlib.import_module(name)
    return True
"""


@pytest.mark.parametrize(
    ("line", "is_torch"),
    [
        ("{}, _ = try_import_torch()", True),
        ("{} = Late('torch')", True),
        ("{} = Proxy('torch')", True),
        ("{} = load('torch')", True),
        ("{} = has('torch')", False),
        ("{} = logging.getLogger('torch')", False),
    ],
)
def test_a_loader_is_known_by_what_it_does_and_not_by_the_variable(project, line, is_torch):
    project({f"{name}_user.py": f"{LOADERS}{line.format(name)}\n{name}.nn.Buffer" for name in ("torch", "backend")})
    assert [finding.name for finding in check().findings] == ["torch.nn.Buffer"] * 2 * is_torch


@pytest.mark.parametrize("test", ["torch.__version__ < '1.8'", "hasattr(torch, 'rfft')"])
def test_a_call_for_releases_older_than_the_database_is_no_dead_code(project, test):
    project({"a.py": f"import torch\ndef _old(x): return torch.rfft(x)\ndef f(x):\n    if {test}: return _old(x)"})
    assert [finding for finding in check().findings if finding.is_error] == []


def test_code_after_a_with_block_that_does_return(project):
    source = """
        import torch
        def without_gradients(x):
            with torch.no_grad():
                return x
            return torch.rfft(x)
        def with_a_fallback(x, lock):
            with lock:
                if not hasattr(torch, "rfft"):
                    return x
            return torch.rfft(x)
    """
    project({"a.py": source})
    assert [finding for finding in check().findings if finding.is_error] == []


def test_a_guard_on_torch_from_a_loader(project):
    guarded = "if th.__version__ >= '2.5':\n    layers.Buffer\n    th.accelerator"
    project({"a.py": f"{LOADERS}th, layers = try_import_torch()\n{guarded}"})
    report = check()
    assert [(finding.name, finding.versions) for finding in report.findings] == [("torch.accelerator", ("2.5",))]
    assert not report.unchecked


def test_a_try_that_returns_an_attribute_of_an_argument(expect):
    expect(
        """
        def logits_of(output):
            try:
                return output.logits
            except AttributeError:
                pass
            return nn.Buffer(output)  # missing-name 2.4
        """
    )


@pytest.mark.parametrize("filler", ["captured", "lambda value: captured.update(x=value)"])
def test_an_early_exit_that_reads_a_dictionary_which_other_code_fills(expect, filler):
    expect(
        f"""
        def probe(model):
            captured = {{}}
            try:
                with torch.no_grad():
                    model({filler}, torch.ones(1))
                    value = captured.get("x")
            except Exception:
                return None
            if value is None:
                return None
            return nn.Buffer(value)  # missing-name 2.4
        """
    )


@pytest.mark.parametrize(
    "statements",
    [
        "try: return torch.ops.fbgemm.run(x)\nexcept AttributeError: pass",
        "if hasattr(torch.ops.fbgemm, 'run'): return",
        "if has_musa(): return",
        "try: return download(x)\nexcept Exception: pass",
    ],
)
def test_a_try_or_test_of_something_else_is_no_fallback_for_older_releases(project, statements):
    source = f"""
import torch
def has_musa():
    try: return hasattr(torch, "musa") and torch.musa.is_available()
    except ModuleNotFoundError: return False
def download(x):
    return torch.hub.load(x, x)
def run(x):
{textwrap.indent(statements, "    ")}
    torch.jit.trace
"""
    project({"a.py": source})
    assert [finding.name for finding in check().findings] == ["torch.jit.trace"]


def test_a_short_try_of_torch_may_have_a_fallback_for_older_releases(expect):
    expect("""
        def solve(a, b):
            try:
                return torch.linalg.solve(a, b)
            except Exception:
                return torch.jit.trace(a, b)  # unchecked
    """)


def test_a_flag_or_helper_that_cannot_be_evaluated_has_the_direction_of_its_comparison(expect):
    expect("""
        from another_project import parse
        NEW = parse(torch.__version__) >= parse("2.5")
        def is_old():
            return not NEW
        torch.jit.trace if NEW else None  # missing-name 2.16
        None if NEW else torch.jit.trace  # unchecked
        torch.jit.trace if is_old() else None  # unchecked
        None if is_old() else torch.jit.trace  # missing-name 2.16
    """)


def test_a_word_in_a_list_that_a_decorator_takes_is_no_registry_key(expect):
    expect("""
        from another_project import modifier
        @modifier(modes=["flex", "eager"])
        def enable():
            nn.Buffer  # missing-name 2.4
        def choose(mode):
            if mode == "flex" and torch.__version__ < "2.5":
                raise ValueError
    """)


def test_a_try_does_not_guard_a_function_that_is_returned_in_a_wrapper(expect):
    expect("""
        import types
        def _bind(owner):
            def method(self):
                torch.jit.trace  # missing-name 2.16
            return types.MethodType(method, owner)
        def install(owner):
            try:
                owner.method = _bind(owner)
            except AttributeError:
                pass
    """)


def test_an_abstract_method_that_is_called_on_some_releases_refuses_none(expect):
    expect("""
        class Base:
            def compute(self):
                raise NotImplementedError
            def prepare(self):
                if torch.__version__ >= "2.5":
                    return self.compute()
            def run(self):
                prepared = self.prepare()
                torch.jit.trace  # missing-name 2.16
    """)


def test_a_setting_beside_a_version_check_may_have_either_value(expect):
    expect("""
        DIRECT = False
        def export():
            if torch.__version__ < "2.5" or not DIRECT:
                return
            nn.Buffer
            torch.jit.trace  # missing-name 2.16
    """)


def test_a_wrapper_around_a_function_of_torch_does_not_add_it(expect):
    expect(
        "torch.jit.trace  # missing-name 2.16",
        patches="def logged(original): ...\ntorch.jit.trace = logged(torch.jit.trace)  # missing-name 2.16",
    )


def test_an_attribute_that_changes_during_an_objects_life(expect):
    expect("""
        from another_project import Kernel
        class Checker(Kernel):
            def __init__(self):
                self.issues = []
            def scan(self, model):
                try:
                    model(torch.float32)
                except AttributeError:
                    self.issues.append(model)
                if hasattr(torch.nn, "Buffer") and model.is_large:
                    self.persistent = False
            def report(self):
                if self.issues:
                    torch.jit.trace  # missing-name 2.16
                if self.persistent:
                    torch.jit.trace  # missing-name 2.16
    """)


@pytest.mark.parametrize(
    "tried", ["yield", "yield torch.float32", "from typing import Self", "x = config.dtype or torch.float32"]
)
def test_a_handler_runs_unless_its_body_only_looks_up_names_of_torch(expect, tried):
    expect(f"""
        def manage(config):
            try:
                {tried}
            except Exception:
                nn.Buffer  # missing-name 2.4
    """)
