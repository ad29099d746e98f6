"""Public code that the project itself runs only behind a guard is left unchecked, and other public code is not.

nn.Buffer came in 2.5, and torch.jit.trace went in 2.16.
"""


def test_functions(expect):
    expect(
        """
        from .kernels import also_called_freely, exported, kernel, outer
        def run(pool):
            also_called_freely()
            if torch.__version__ >= "2.5":
                also_called_freely(), exported(), pool.submit(outer)
        """,
        kernels="""
        def kernel():
            nn.Buffer  # unchecked
            F.scaled_dot_product_attention(1, 2, 3, enable_gqa=True)  # unchecked
            torch.accelerator  # missing-name 2.5, unchecked 2.4
            torch.jit.trace  # missing-name 2.16
        def outer():
            kernel()
        def also_called_freely():
            nn.Buffer  # missing-name 2.4
        def never_called():
            nn.Buffer  # missing-name 2.4
        def exported():
            nn.Buffer  # missing-name 2.4
        """,
        __init__="from .kernels import exported",
    )


def test_a_fallback_for_older_releases(expect):
    expect("""
        def traced():
            torch.jit.trace  # unchecked
        def export():
            return None if torch.__version__ >= "2.16" else traced()
    """)


def test_methods_and_classes(expect):
    expect("""
        NEW = hasattr(nn, "Buffer")
        class Base:
            def run(self):
                nn.Buffer  # unchecked
        class Modern(Base): ...
        class Always(nn.Module):
            def modern_step(self):
                nn.Buffer  # unchecked
            def forward(self):
                nn.Buffer  # missing-name 2.4
            def run(self, other: Modern):
                if NEW and not isinstance(other, Modern):
                    self.modern_step(), self.forward()
        def build():
            return (Modern if NEW else Always)().run(), isinstance(build, Base)
    """)


def test_tables_and_registries(expect):
    expect("""
        from another_project import register
        def in_a_table():
            nn.Buffer  # unchecked
        def flex():
            nn.Buffer  # unchecked
        def eager():
            nn.Buffer  # missing-name 2.4
        @register("fused")
        def _fused():
            nn.Buffer  # unchecked
        MODERN = [in_a_table]
        BACKENDS = {"flex": flex, "eager": eager}
        def choose(backend):
            if backend in ("flex", "fused") and torch.__version__ < "2.5":
                raise ValueError
        def run(backend):
            BACKENDS[backend]()
            if torch.__version__ >= "2.5":
                MODERN[0]()
    """)


def test_what_is_no_test_of_torch_excuses_nothing(expect):
    expect("""
        def work():
            nn.Buffer  # missing-name 2.4
        def unused():
            nn.Buffer  # missing-name 2.4
        def main():
            try:
                work()
            except Exception:
                pass
            if False:
                unused()
    """)


def test_a_function_in_a_marked_case_of_a_test(expect):
    expect("""
        import pytest
        def make():
            nn.Buffer  # unchecked
        needs_new = pytest.mark.skipif(torch.__version__ < "2.5", reason="")
        @pytest.mark.parametrize("function", [pytest.param(make, marks=needs_new)])
        def test(function): ...
    """)


def test_a_test_for_the_very_name_whose_answer_travels_as_data(expect):
    expect("""
        BACKENDS = ["plain"]
        def detect():
            if hasattr(nn, "Buffer"):
                BACKENDS.append("modern")
        def modern():
            nn.Buffer  # unchecked
            torch.accelerator  # missing-name 2.4 to 2.5
        def always():
            nn.Buffer  # missing-name 2.4
        def run(backend):
            always()
            if backend == "modern":
                modern()
                nn.Buffer  # missing-name 2.4
    """)


def test_another_function_of_the_same_name_is_no_caller(expect):
    expect(
        """
        def fused():
            nn.Buffer  # unchecked
        def run():
            return torch.__version__ >= "2.5" and fused()
        """,
        other="""
        def fused(): ...
        class Layer:
            def run(self):
                return fused(), self.fused
        """,
        third="def build(fused): return fused",
    )


def test_a_registry_key_that_is_refused_by_a_check_that_cannot_be_followed(expect):
    expect("""
        import enum
        from another_project import is_torch_version, register
        class Backend(enum.Enum):
            flex = 1
        @register(Backend.flex)
        def attend():
            nn.Buffer  # unchecked
            torch.jit.trace  # missing-name 2.16
        def choose(backend):
            if backend is Backend.flex and is_torch_version("<", "2.5"):
                raise ValueError
    """)


def test_functions_of_the_same_name_in_packages_for_different_releases(expect):
    expect(
        "if torch.__version__ >= '2.5':\n    from . import new\nelse:\n    from . import old",
        new__in____init__="from ._setup import prepare\nprepare()",
        new__in___setup="def prepare(): nn.Buffer",
        old__in____init__="from ._setup import prepare\nprepare()",
        old__in___setup="def prepare(): torch.jit.trace",
    )


def test_a_call_of_a_default_that_an_import_replaces_is_a_caller(expect):
    expect(
        "from . import fast\nfrom .choice import _run\n_run()",
        choice="def _run(): ...\ntry:\n    from .fast import _run\nexcept ImportError:\n    pass",
        fast="def _run(): nn.Buffer  # missing-name 2.4\nif torch.__version__ >= '2.5': _run()",
    )
