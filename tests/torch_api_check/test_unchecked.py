"""Silence needs a reason: code is checked unless a guard on torch keeps a release away, and doubts are listed.

nn.Buffer came in 2.5, torch.jit.trace went in 2.16, and no release has torch.char.
"""

import json
import os
import textwrap

import pytest

from torch_api_check import check

NO_GUARDS = {
    "a type test": "if isinstance(x, (nn.LayerNorm, nn.RMSNorm)): return",
    "a cache": "if x not in CACHE:\n    CACHE[x] = torch.compile(x)\nif CACHE[x] is None: return",
    "a call that may fail": "try:\n    x = torch.relu(x)\nexcept Exception:\n    return",
    "the version in a message": "print(torch.__version__)\nlog(f'torch {torch.__version__}')",
    "an attribute that a tensor once had": "if not isinstance(getattr(x, 'names', None), dict): return",
    "an abstract method": "Base().run()",
    "a name that sounds like a version": "torch_version_ok = x\nif not torch_version_ok: return",
    "a helper that ends in raise": "def validate():\n    if x: return\n    raise ValueError\nvalidate()",
    "a name that the caller chooses": "if not hasattr(torch, x): raise ValueError",
    "a long catch-all try": "try:\n    y = torch.relu(x)\n    y = y.to(x)\n    return log(y)\nexcept: ...",
    "a stub whose result is assigned in a try": (
        "try:\n    y = Base.stub(torch.float32)\nexcept Exception:\n    return\nif y is None: return"
    ),
    "whether torchvision is installed": "if not HAS_VISION: return",
    "a test of a type's name": "if str(x.dtype).startswith('torch.float8'): return",
    "a logger": "logger.error('failed')",
    "data that passed by a version check": "size = len(load(x, new=torch.__version__ >= '2.5'))\nassert size > 0",
}


@pytest.mark.parametrize("statements", NO_GUARDS.values(), ids=NO_GUARDS)
def test_what_is_no_guard_hides_nothing(expect, statements):
    source = f"""
import importlib.util, logging
from another_project import load, log
logger = logging.getLogger()
CACHE = {{}}
HAS_VISION = importlib.util.find_spec("torchvision") is not None
class Base:
    @staticmethod
    def stub(x): ...
    def run(self):
        raise NotImplementedError
def use(x):
{textwrap.indent(statements, "    ")}
    nn.Buffer  # missing-name 2.4
    torch.jit.trace  # missing-name 2.16
"""
    assert expect(source).unchecked == ()


def test_modules_and_functions_that_only_reach_each_other(expect):
    expect(
        "def _ping():\n    _pong()\n    torch.char  # missing-name\ndef _pong():\n    _ping()",
        left="from . import right\ntorch.char  # missing-name",
        right="from . import left, inner\nif torch.__version__ >= '2.5':\n    from . import modern",
        inner="torch.char  # missing-name",
        modern="from . import partner\nnn.Buffer",
        partner="from . import modern\nnn.Buffer\ntorch.accelerator  # missing-name 2.5",
    )


def test_a_skipped_test_does_not_guard_the_library(expect, project):
    project({"tests/test_it.py": "import torch\nif torch.__version__ >= '2.5':\n    from demo import main\n"})
    expect("nn.Buffer  # missing-name 2.4")


def test_each_branch_of_an_option_that_old_releases_are_refused(expect):
    expect("""
        def build(kind):
            if kind == "flex" and torch.__version__ < "2.5":
                raise ValueError
            if kind != "flex":
                nn.Buffer  # missing-name 2.4
            else:
                nn.Buffer
            if kind in ("flex", "other"):
                nn.Buffer  # unchecked
    """)


def test_a_doubt_excuses_only_what_the_guard_could_be_for(expect):
    expect("""
        from another_project import is_torch_version, new_enough, require_version
        def requirement():
            require_version("torch>=2.5")
            nn.Buffer  # unchecked
            torch.jit.trace  # missing-name 2.16
        def branches():
            if is_torch_version(">=", "2.5"):
                nn.Buffer  # unchecked
                torch.jit.trace  # missing-name 2.16
            else:
                torch.jit.trace  # unchecked
        def early_return():
            if new_enough(torch.__version__):
                return
            torch.jit.trace  # unchecked
            torch.char  # missing-name
        def has_buffers():
            return "Buffer" in dir(nn)
        def fast_result():
            return 1 if has_buffers() else None
        def data():
            if (result := fast_result()) is not None:
                return result
            torch.jit.trace  # missing-name 2.16
        def feature():
            if "Buffer" in dir(nn):
                nn.Buffer  # unchecked
                torch.jit.trace  # missing-name 2.16
            if "trace" in dir(torch.jit):
                torch.jit.trace  # unchecked
    """)


def test_no_verdict_depends_on_how_a_name_is_spelled(expect):
    expect(
        """
        from . import banana
        from .banana import apple, pear, plum, fig, OOPS
        pear.Buffer  # missing-name 2.4
        banana.pear.Buffer  # missing-name 2.4
        apple("2.0")  # dead-check
        if fig: ...  # dead-check
        def run():
            plum()
            pear.Buffer
        try:
            pear.Buffer
        except OOPS:
            pass
        class net(nn.Module):
            def swap(this):
                this.set_submodule("a", None)  # missing-name 2.4
        """,
        banana="""
        pear = nn
        OOPS = (ImportError, AttributeError)
        def apple(wanted):
            return torch.__version__ >= wanted
        fig = apple("2.1")  # dead-check
        def plum():
            assert apple("2.5")
        """,
        starred="from .banana import *\npear.Buffer  # missing-name 2.4",
    )


def test_a_helper_that_is_followed_only_in_part(expect):
    expect("""
        import os
        def satisfies(have, wanted):
            if "marker" in wanted:
                return True
            return tuple(map(int, have.split(".")[:2])) >= tuple(map(int, wanted.split(".")))
        def is_new():
            if os.environ.get("SKIP"):
                return True
            return torch.__version__ >= "2.5"
        satisfies(str(torch.__version__), "2.5") and nn.Buffer
        is_new() and nn.Buffer  # unchecked
        def require():
            if os.environ.get("SKIP"):
                return
            assert torch.__version__ >= "2.5"
        def run():
            require()
            nn.Buffer  # unchecked
    """)


def test_a_flag_on_a_class(expect):
    expect("""
        class Features:
            buffers = False
            probed = False
            @classmethod
            def probe(cls):
                cls.probed = hasattr(nn, "Buffer")
        if torch.__version__ >= "2.5":
            Features.buffers = True
        class Base:
            modern = False
            def run(self):
                Features.buffers and nn.Buffer  # unchecked
                Features.probed and nn.Buffer
                self.modern and nn.Buffer  # unchecked
        class Child(Base):
            modern = torch.__version__ >= "2.5"
    """)


def test_a_flag_from_another_packages_base_class(expect):
    expect("""
        from another_project import Attention
        class Ours(Attention):
            def forward(self):
                self.fused and nn.Buffer  # unchecked
                self.fused or nn.Buffer  # missing-name 2.4
                self.training and nn.Buffer  # missing-name 2.4
    """)


def test_a_branch_for_nightlies_and_tests_of_the_build(expect):
    expect("""
        if "dev" in torch.__version__:
            torch.only_in_nightlies
        if "+cu" in torch.__version__:
            nn.Buffer  # missing-name 2.4
        def is_internal():
            return not hasattr(torch.version, "git_version")
        if is_internal(): ...
        if hasattr(torch._C, "_jit_set_profiling_mode"): ...
    """)


def test_the_summary_counts_and_the_option_lists(project, cli):
    source = "import torch\nfrom other import TORCH_2_5\nif TORCH_2_5:\n    torch.nn.Buffer\ntorch.npu.empty_cache()\n"
    project({"a.py": source})
    assert "Left unchecked: 2 uses. --show-unchecked says why.\n" in cli("check").out
    run = cli("check", "--show-unchecked", "--torch", "2.4")
    assert (run.status, run.out.splitlines()[:2]) == (
        0,
        [
            "unchecked: a.py:4:5: `torch.nn.Buffer` on 2.4: "
            "`TORCH_2_5` (a.py:3) may guard it, but could not be worked out",
            "unchecked: a.py:5:1: `torch.npu.empty_cache` on 2.4: it depends on the build or on another package",
        ],
    )
    assert [item["line"] for item in json.loads(cli("check", "--format=json").out)["unchecked"]] == [4, 5]


def test_a_linked_folder_is_counted_unless_it_is_checked_anyway(project, cli, tmp_path, tmp_path_factory):
    project({"src/a.py": ""})
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    (elsewhere / "b.py").write_text("import torch\ntorch.char\n")
    (tmp_path / "linked").symlink_to(elsewhere)
    (tmp_path / "alias").symlink_to(tmp_path / "src")
    assert "Left unchecked: 1 linked folder." in cli("check").out
    assert cli("check", "linked").status == 1


def test_an_unreadable_folder_is_a_failure(project, tmp_path, monkeypatch):
    project({"a.py": "", "closed/b.py": ""})
    scandir = os.scandir

    def refusing(path):  # Permissions would not stop root, as whom containers run.
        if str(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    report = check()
    assert report.failures == {tmp_path / "closed": "the folder cannot be read: Permission denied"}
    assert report.exit_status == 2


def test_a_handler_that_gives_up_is_no_guard(expect):
    expect(
        """
        import sys
        def reworded():
            try:
                return nn.Buffer(1)  # missing-name 2.4
            except Exception as error:
                raise RuntimeError("failed") from error
        def main():
            try:
                torch.char()  # missing-name
            except Exception:
                sys.exit(1)
        def states_a_minimum():
            try:
                return nn.Buffer(1)
            except AttributeError:
                raise RuntimeError("This needs torch 2.5") from None
        def recovers():
            try:
                torch.char()  # unchecked
            except Exception:
                pass
        """,
        optional="""
        try:
            import torch
            from torch.nn import Buffer  # missing-name 2.4
        except ImportError as error:
            raise ImportError("Please install torch") from error
        """,
    )


STAND_INS = {
    "a mock": "try:\n    import torch\nexcept ImportError:\n    torch = MagicMock()",
    "a lazy loader": "if TYPE_CHECKING:\n    import torch\nelse:\n    torch = LazyLoader('torch')",
    "importorskip": "torch = pytest.importorskip('torch')",
    "__import__": "torch = __import__('torch')",
    "a global": "torch = None\ndef load():\n    global torch\n    import torch",
    "a script's variable": "import torch\nif __name__ == '__main__':\n    torch = 1",
    "a tuple": "import torch as first\ntorch, other = first, 1",
}


@pytest.mark.parametrize("binding", STAND_INS.values(), ids=STAND_INS)
def test_an_unusual_binding_of_torch(project, binding):
    head = "import pytest\nfrom typing import TYPE_CHECKING\nfrom other import LazyLoader, MagicMock\n"
    use = "def f():\n    if torch.__version__ >= '2.5':\n        torch.nn.Buffer\n    torch.jit.trace\n"
    project({"a.py": f"{head}{binding}\n{use}"})
    assert [finding.name for finding in check().findings] == ["torch.jit.trace"]


def test_a_name_whose_import_is_guarded_and_whose_use_is_not(expect):
    expect(
        """
        try:
            from torch.nn import Buffer
        except ImportError:
            Buffer = None
        def careless():
            return Buffer(1)  # unchecked
        def careful():
            return Buffer is not None and Buffer(1)
        """,
        starred="from torch.nn import *\nBuffer(1)  # unchecked",
        replaced="try:\n    from torch.nn import Buffer\nexcept ImportError:\n    class Buffer: ...\nBuffer(1)",
    )


def test_code_that_runs_before_a_guard_or_despite_it(expect):
    expect(
        """
        import pytest
        @pytest.mark.skipif(torch.__version__ < "2.5", reason="")
        class TestBuffers:
            kind = nn.Buffer  # missing-name 2.4
            def test(self):
                nn.Buffer
        class Strict(nn.Module):
            def __init__(self):
                assert torch.__version__ >= "2.5"
        class Lenient(Strict):
            def __init__(self): ...
            def _apply(self, fn, recurse=True):
                nn.Buffer  # missing-name 2.4
        def abstract():
            raise NotImplementedError
        def run(model):
            abstract()
            nn.Buffer  # missing-name 2.4
            if torch.__version__ >= "2.5":
                from . import script
                model._apply(print)
        """,
        script="nn.Buffer\nif __name__ == '__main__':\n    nn.Buffer  # missing-name 2.4",
        early="def make():\n    nn.Buffer  # missing-name 2.4\nmake()\nassert torch.__version__ >= '2.5'",
    )


def test_the_default_of_a_field_decides_no_condition(expect):
    expect("""
        from dataclasses import dataclass
        @dataclass
        class Config:
            layers: int = 0
            mode: str = "eager"
            minimum: str = "2.5"
        def build(config: Config):
            if config.layers > 0 or torch.__version__ >= "2.5":
                nn.Buffer  # unchecked
            if config.mode == "fused" or torch.__version__ >= "2.5":
                nn.Buffer  # unchecked
            if torch.__version__ >= config.minimum:
                nn.Buffer
    """)


def test_a_test_for_the_name_in_another_file(expect):
    expect(
        """
        from .detect import level
        def modern():
            nn.Buffer  # unchecked
        modern.is_modern = True
        def run(settings):
            if settings.get("level", level) > 1:
                modern()
        """,
        unrelated="""
        def average():
            nn.Buffer  # missing-name 2.4
        def report(verbose):
            if verbose:
                average()
        """,
        detect="""
        def level():
            return 1 + hasattr(nn, "Buffer")
        """,
    )


def test_a_test_of_an_attribute_that_torch_gives_its_objects_in_some_releases(expect):
    expect("""
        from torch.profiler import profile
        def tested(profiler):
            if getattr(profiler, "toggle_collection_dynamic", None) is None:
                return
            nn.Buffer  # unchecked
            torch.jit.trace  # missing-name 2.16
        def our_own(profiler):
            if hasattr(profiler, "label"):
                nn.Buffer  # missing-name 2.4
    """)


def test_a_helper_that_reads_a_name_whose_import_failed(expect):
    expect("""
        try:
            from torch.compiler import is_exporting
        except ImportError:
            pass
        def tracing(forced):
            return forced or is_exporting()  # unchecked
        def check(forced):
            if not tracing(forced):
                return
            nn.Buffer  # unchecked
    """)


def test_a_class_that_says_on_which_releases_it_applies(expect):
    expect("""
        NEW = torch.__version__ >= "2.5"
        def load():
            nn.Buffer  # unchecked
        class Backend:
            def applies(self, path):
                return path and NEW
            def read(self):
                load()
                torch.accelerator  # missing-name 2.5, unchecked 2.4
                torch.jit.trace  # missing-name 2.16
        def read(backends, path):
            for backend in backends:
                if not backend.applies(path):
                    continue
                backend.read()
            backends[0].read()
        from lightning import Accelerator
        class Device(Accelerator):
            @staticmethod
            def is_available():
                return NEW
            def setup(self):
                nn.Buffer  # unchecked
        class Layer:
            def is_fused(self):
                return NEW
            def run(self):
                self.is_fused()
                nn.Buffer  # missing-name 2.4
    """)


def test_a_private_name_that_the_project_may_add(expect):
    expect("""
        def wrap(module, name):
            setattr(module, "_" + name, getattr(module, name))
        torch._matmul  # unchecked
        torch.matmull  # missing-name
    """)


def test_an_attention_that_transformers_refuses_on_old_releases(expect):
    expect("""
        class Flex:
            def forward(self):
                nn.Buffer  # unchecked
        class Eager:
            def forward(self):
                nn.Buffer  # missing-name 2.4
        ATTENTION = {"eager": Eager, "flex_attention": Flex}
        def build(config):
            if config._attn_implementation == "flex_attention":
                nn.Buffer  # unchecked
            return ATTENTION[config._attn_implementation]()
    """)


def test_a_subclass_of_an_attention_that_transformers_refuses(expect):
    source = """
        from transformers.models.bert.modeling_bert import BertSdpaSelfAttention, BertSelfAttention
        class Fused(BertSdpaSelfAttention):
            def forward(self, q):
                F.scaled_dot_product_attention(q, q, q, scale=1)  # unchecked
        class Eager(BertSelfAttention):
            def forward(self, q):
                F.scaled_dot_product_attention(q, q, q, scale=1)  # missing-argument 2.0
    """
    expect(source, torch=">=2.0")


def test_a_version_that_is_looked_up_by_the_modules_own_name(expect):
    expect("""
        import importlib.metadata
        from packaging.version import Version
        NEW = Version(importlib.metadata.version(torch.__name__)) >= Version("2.5")
        if NEW:
            nn.Buffer
            torch.accelerator  # missing-name 2.5
    """)


def test_a_flag_whose_evaluation_loses_track_of_the_version(expect):
    expect("""
        import importlib.metadata
        DISTRIBUTIONS = importlib.metadata.packages_distributions()
        def version_of(module):
            return importlib.metadata.version(DISTRIBUTIONS[module][0])
        NEW = tuple(map(int, version_of(torch.__name__).split(".")[:2])) >= (2, 5)
        def require():
            assert NEW
        if NEW:
            nn.Buffer  # unchecked
        def run():
            require()
            nn.Buffer  # unchecked
    """)


def test_an_attribute_of_a_function_that_hides_a_module(expect):
    expect("""
        from torch.distributed._composable import replicate
        replicate.state  # unchecked
    """)


def test_a_release_that_is_recognised_by_its_commit(expect):
    expect("""
        if torch.version.git_version == "a8d6afb511a69687bbb2b7e88a3cf67917e1697e":
            nn.Buffer  # unchecked
    """)


def test_a_name_that_the_file_adds_and_then_passes_to_a_function(expect):
    expect("""
        if not hasattr(nn, "Buffer"):
            nn.Buffer = torch.Tensor
        def is_buffer(x):
            answer = isinstance(x, nn.Buffer)  # unchecked
    """)


def test_a_flag_from_a_module_that_the_version_picks(expect):
    expect(
        """
        if torch.__version__ >= "2.5":
            from .new import HAS_BUFFER
        else:
            from .old import HAS_BUFFER
        HAS_BUFFER and nn.Buffer  # unchecked
        """,
        new="HAS_BUFFER = True",
        old="HAS_BUFFER = False",
    )


def test_a_long_try_that_reports_whether_it_worked(expect):
    expect("""
        def can_hash():
            try:
                x = torch.ones(1)
                x = x.float()
                x.hash_tensor()
                return True
            except Exception:
                return False
        def digest(x: torch.Tensor):
            return can_hash() and x.hash_tensor()  # unchecked
    """)


@pytest.mark.parametrize(
    ("call", "error"),
    [("nn.Buffer(x)", "AttributeError"), ("F.scaled_dot_product_attention(x, enable_gqa=x)", "TypeError")],
)
def test_the_fallback_for_a_helper_that_needs_a_new_release(expect, call, error):
    expect(f"""
        def _new(x):
            return {call}
        def run(x):
            try:
                return _new(x)
            except {error}:
                return torch.jit.trace(x)  # unchecked
    """)


def test_the_fallback_for_a_private_function_that_the_database_omits(expect):
    expect("""
        try:
            torch._C._export_graph()  # unchecked
        except AttributeError:
            torch.jit.trace  # unchecked
    """)
