"""A checked project's tests get no error on a release that skips them. nn.Buffer came in 2.5."""

from tests.torch_api_check.guard_helpers import HELPERS


def test_guards_of_scripts_and_tests(expect):
    expect("""
        import contextlib, pytest
        from unittest import mock
        OLD = torch.__version__ < "2.5"
        def main(parser):
            if OLD:
                parser.error("too old")
            nn.Buffer  # unchecked
        @contextlib.contextmanager
        def new_torch():
            if OLD:
                raise RuntimeError
            yield
        def run():
            with new_torch():
                nn.Buffer
            with mock.patch("torch.nn.Buffer", create=True):
                nn.Buffer
            with mock.patch("torch.nn.Linear", create=True):
                nn.Buffer  # missing-name 2.4
        @pytest.fixture
        def new():
            if OLD:
                pytest.skip()
        @pytest.mark.usefixtures("new")
        def test_fixture():
            nn.Buffer
        CASES = [
            pytest.param(lambda: nn.Buffer, marks=pytest.mark.skipif(OLD, reason="old")),
            pytest.param(nn.Buffer, marks=pytest.mark.skipif(OLD, reason="old")),  # missing-name 2.4
        ]
    """)


def test_a_file_that_pytest_does_not_collect(expect):
    conftest = """
        collect_ignore = []
        if torch.__version__ < "2.5":
            collect_ignore.append("test_new.py")
    """
    new = "nn.Buffer\ntorch.accelerator  # missing-name 2.5"
    expect(conftest=conftest, test_new=new, test_other="nn.Buffer  # missing-name 2.4")


def test_the_registry_gates_tests_by_their_id(expect, tmp_path):
    (tmp_path / "upstream-issues.toml").write_text("""
        format = 1
        [buffer]
        title = "Buffer is new"
        torch = "<=2.4"
        tests = ["demo/main.py::test_gated[cpu]", "demo/*::TestAll"]
        [buffer.cases.module]
        torch = ["<2.6"]
        tests = "demo/test_whole.py"
    """)
    source = """
        def test_gated():
            nn.Buffer
            torch.accelerator  # missing-name 2.5
        def test_gated_not():
            nn.Buffer  # missing-name 2.4
        class TestAll:
            def test(self):
                nn.Buffer
    """
    expect(source, test_whole="torch.accelerator")


def test_guards_of_tests(expect):
    source = """
        import unittest, pytest
        from .helpers import NEW
        needs_new = pytest.mark.skipif(not NEW, reason="old")
        @needs_new
        def test_marker(): nn.Buffer
        @unittest.skipUnless(NEW, "old")
        class Cases(unittest.TestCase):
            def test_method(self): nn.Buffer
        @pytest.mark.torch_skip("<2.5", reason="old")
        def test_gate(): nn.Buffer
        def test_skip():
            if not NEW:
                pytest.skip()
            nn.Buffer
        def test_import():
            pytest.importorskip("torch", minversion="2.5")
            nn.Buffer
        @pytest.fixture
        def new_torch():
            if not NEW:
                pytest.skip()
        def test_fixture(new_torch): nn.Buffer
        @RunIf(min_torch="2.5")
        def test_home_made_marker(): nn.Buffer  # unchecked
        @pytest.mark.skipif(NEW, reason="the wrong way round")
        def test_wrong():
            nn.Buffer  # missing-name 2.4
    """
    marked = "import pytest\npytestmark = pytest.mark.skipif(torch.__version__ < '2.5')\ndef test(): nn.Buffer"
    expect(source, helpers=HELPERS, marked=marked)


def test_a_marker_that_may_be_for_a_removal(expect):
    expect("""
        import pytest
        from another_project import is_torch_version
        @pytest.mark.upstream("gone")
        def test_gated():
            torch.jit.trace  # unchecked
        @pytest.mark.skipif(is_torch_version(">=", "2.16"), reason="removed")
        def test_old():
            torch.jit.trace  # unchecked
        @pytest.mark.skipif(is_torch_version("<", "2.5"), reason="too old")
        def test_new():
            torch.jit.trace  # missing-name 2.16
    """)


def test_an_option_that_is_switched_off_is_no_guard(expect):
    expect("""
        import pytest
        from unittest import mock
        @pytest.fixture(autouse=False)
        def new():
            if torch.__version__ < "2.5":
                pytest.skip()
        def test_without_the_fixture():
            nn.Buffer  # missing-name 2.4
        def patched():
            with mock.patch("torch.nn.Buffer", create=False):  # missing-name 2.4
                nn.Buffer  # missing-name 2.4
    """)


def test_an_expected_failure_covers_only_its_own_exceptions(expect):
    expect("""
        import pytest
        OLD = torch.__version__ < "2.5"
        wrong_type = pytest.mark.xfail(OLD, raises=TypeError)
        @pytest.mark.xfail(OLD, raises=(AttributeError, ValueError))
        def test_expected():
            nn.Buffer
            torch.accelerator  # missing-name 2.5
        @wrong_type
        def test_another():
            F.scaled_dot_product_attention(1, 2, 3, enable_gqa=True)
            nn.Buffer  # missing-name 2.4
    """)


def test_pytest_collects_a_file_that_another_imports_under_a_guard(expect):
    expect(
        test_first="if torch.__version__ >= '2.5':\n    from . import helpers, test_second",
        test_second="nn.Buffer  # missing-name 2.4",
        helpers="nn.Buffer",
    )
