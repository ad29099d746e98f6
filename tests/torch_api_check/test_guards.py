"""Correct code gets no error, however it keeps old releases away. nn.Buffer came in 2.5."""

import pytest

from tests.torch_api_check.guard_helpers import HELPERS


@pytest.mark.parametrize(
    "condition",
    [
        "NEW",
        "helpers.TORCH.release[:2] >= (2, 5)",
        'torch.__version__ >= "2.5"',
        "torch.__version__ >= (2, 5)",
        'not torch.__version__.startswith("2.4.")',
        "PARTS > (2, 4)",
        "tuple(PARTS[index] for index in range(2)) > (2, 4)",
        "MAJOR > 2 or (MAJOR == 2 and MINOR >= 5)",
        "TORCH.major * 100 + TORCH.minor >= 205",
        'is_torch_version(">=", "2.5")',
        'not is_torch_version("<", wanted="2.5.0")',
        'torch.__version__ in SpecifierSet(">=2.5")',
        'hasattr(nn, "Buffer")',
        'getattr(nn, "Buffer", None) is not None',
        'importlib.util.find_spec("torch.nn.attention.flex_attention")',
        "IMPORTED",
        "Buffer is not None",
        "Features.new",
        'lightning_utilities.core.imports.compare_version("torch", operator.ge, "2.5.0")',
        'lightning_utilities.core.imports.RequirementCache("torch>=2.5")',
        'accelerate.utils.is_torch_version(">=", "2.5")',
        'transformers.utils.is_torch_greater_or_equal("2.5")',
        "Features.at_least(2, 5)",
    ],
)
def test_a_condition_guards_its_own_branch_only(expect, condition):
    source = f"""
        import accelerate, lightning_utilities, transformers
        from . import helpers
        from .helpers import *
        if {condition}:
            nn.Buffer
        else:
            nn.Buffer  # missing-name 2.4
    """
    expect(source, helpers=HELPERS)


def test_a_guard_with_too_low_a_bound(expect):
    source = """
        from .helpers import is_torch_version
        if is_torch_version(">=", "2.5"):
            torch.accelerator  # missing-name 2.5
    """
    expect(source, helpers=HELPERS)


def test_a_condition_about_something_else_is_no_guard(expect):
    expect("""
        import sys
        def run(flag):
            if flag and torch.cuda.is_available() and sys.version_info >= (3, 9):
                nn.Buffer  # missing-name 2.4
    """)


def test_expressions(expect):
    source = """
        from .helpers import NEW
        nn.Buffer if NEW else None
        NEW and nn.Buffer
        not NEW or nn.Buffer
        [nn.Buffer for _ in range(2) if NEW]
        NEW or nn.Buffer  # missing-name 2.4
    """
    expect(source, helpers=HELPERS)


@pytest.mark.parametrize(
    "exit",
    [
        "if not NEW: return",
        "if not NEW: raise RuntimeError",
        "if not NEW: continue",
        "if not NEW: sys.exit(1)",
        "assert NEW",
        'require("2.5")',
    ],
)
def test_an_early_exit_guards_what_follows(expect, exit):
    source = f"""
        from .helpers import *
        def run(items):
            for item in items:
                nn.Buffer  # missing-name 2.4
                {exit}
                nn.Buffer
    """
    expect(source, helpers=HELPERS)


def test_an_option_that_old_releases_are_refused(expect):
    source = """
        from .helpers import NEW
        class Layer:
            def __init__(self, buffered):
                if buffered and not NEW:
                    raise ValueError
                self.buffered = buffered
            def run(self):
                if self.buffered:
                    nn.Buffer
                nn.Buffer  # missing-name 2.4
    """
    expect(source, helpers=HELPERS)


def test_a_class_that_refuses_old_releases_in_a_way_that_cannot_be_followed(expect):
    expect("""
        from another_project import TORCH_GREATER_EQUAL_2_5
        class Strategy:
            def __init__(self):
                if not TORCH_GREATER_EQUAL_2_5:
                    raise ImportError
            def run(self):
                nn.Buffer  # unchecked
        class Abstract:
            def __init__(self):
                raise NotImplementedError
            def run(self):
                nn.Buffer  # missing-name 2.4
    """)


@pytest.mark.parametrize(
    "requirement",
    ['min_versions = {"torch": "2.5.0"}', 'MIN_TORCH_VERSION: str = "2.5"', 'requires = ("numpy", "torch>=2.5")'],
)
def test_a_class_that_states_its_requirement_as_data(expect, requirement):
    expect(f"""
        class Base:
            {requirement}
        class Exporter(Base):
            def run(self):
                nn.Buffer  # unchecked
                torch.accelerator  # missing-name 2.5, unchecked 2.4
        @register("export")
        def _patch():
            nn.Buffer  # unchecked
        def public():
            nn.Buffer  # missing-name 2.4
    """)


@pytest.mark.parametrize(
    "attribute",
    ['tested = {"torch": "2.5"}', 'min_versions = {"onnx": "2.5"}', 'min_torchvision = "2.5"', 'min_version = "2.5"'],
)
def test_other_versions_in_a_class_guard_nothing(expect, attribute):
    expect(f"""
        class Strict:
            min_versions = {{"torch": "2.5"}}
        class Exporter(Strict):
            min_versions = {{}}
            {attribute}
            def run(self):
                nn.Buffer  # missing-name 2.4
        @register("export")
        def _patch():
            nn.Buffer  # missing-name 2.4
    """)


def test_a_question_about_the_fields_of_a_torch_class(expect):
    expect("""
        from dataclasses import fields
        from torch.distributed.launcher.api import LaunchConfig
        def launch():
            has_numa = any(field.name == "numa_options" for field in fields(LaunchConfig))
            if has_numa:
                from torch.numa.binding import NumaOptions  # unchecked
            if "numa_options" in LaunchConfig.__dataclass_fields__:
                from torch.numa.binding import NumaOptions  # unchecked
            from torch.numa.binding import NumaOptions  # missing-name 2.4 to 2.8
    """)


def test_a_vendors_device_guards_the_names_that_its_build_adds(expect):
    expect("""
        from another_project import is_hpu_available
        def activities():
            if is_hpu_available():
                torch.profiler.ProfilerActivity.HPU  # unchecked
                nn.Buffer  # missing-name 2.4
    """)


def test_a_condition_that_has_the_name_as_a_string(expect):
    expect("""
        def export(method, backend):
            if method == "script":
                torch.jit.script  # missing-name 2.16
            if backend.supports("trace"):
                torch.jit.trace  # unchecked
    """)


def test_a_device_that_a_vendor_used_to_add(expect):
    source = """
        def synchronize(device):
            if device.type == "xpu":
                torch.xpu.synchronize()  # unchecked
            torch.xpu.is_available()  # missing-name 2.2
    """
    expect(source, torch=">=2.2")


def test_a_flag_set_by_trying_an_assignment(expect):
    source = """
        try:
            torch._dynamo.config.verbose = True
            HAS_DYNAMO = True
        except AttributeError:
            HAS_DYNAMO = False
        HAS_DYNAMO and torch.compile
    """
    expect(source, torch=">=1.13")


def test_a_fallback_for_releases_older_than_the_database(expect):
    expect("""
        try:
            from torch.linalg import eigh
            HAS_EIGH = True
        except ImportError:
            HAS_EIGH = False
        torch.fft.rfft if hasattr(torch, "fft") else torch.rfft  # dead-check
        HAS_EIGH or torch.only_in_old_releases
    """)


def test_a_flag_on_an_annotated_argument(expect):
    expect("""
        class Options:
            buffers: bool = torch.__version__ >= "2.5"
        def run(options: Options):
            options.buffers and nn.Buffer
    """)


def test_try(expect):
    expect("""
        import contextlib
        try:
            nn.Buffer
        except AttributeError:
            pass
        with contextlib.suppress(Exception):
            nn.Buffer
        try:
            nn.Buffer  # missing-name 2.4
        except ImportError:
            pass
        try:
            from torch.nn import Buffer  # missing-name 2.4
        except ModuleNotFoundError:
            pass
        try:
            from torch.distributed.tensor import DTensor
        except ImportError:
            from torch.distributed._tensor import DTensor
        else:
            nn.Buffer
        try:
            from torch.optim.lr_scheduler import LRScheduler
        except ImportError:
            from torch._six import only_for_old_releases
    """)


def test_match(expect):
    source = """
        from .helpers import PARTS
        match PARTS:
            case (2, 4):
                nn.Buffer  # missing-name 2.4
            case _:
                nn.Buffer
    """
    expect(source, helpers=HELPERS)


def test_a_decorator_that_refuses_old_releases(expect):
    source = """
        from .helpers import needs
        @needs("2.5")
        def run():
            nn.Buffer
            torch.accelerator  # missing-name 2.5
    """
    expect(source, helpers=HELPERS)


def test_a_private_function_is_reached_through_its_callers(expect):
    source = """
        from .helpers import NEW
        def _inner():
            return nn.Buffer
        def _guarded():
            return _inner()
        def _also_unguarded():
            return nn.Buffer  # missing-name 2.4
        def public():
            return nn.Buffer  # missing-name 2.4
        def run():
            if NEW:
                _guarded(), _also_unguarded()
            _also_unguarded()
    """
    expect(source, helpers=HELPERS)


def test_a_module_inherits_the_guard_on_its_import(expect):
    expect(
        """
        from .helpers import NEW
        from . import always
        if NEW:
            from . import modern, always
        try:
            from .optional import Buffer
        except ImportError:
            pass
        """,
        helpers=HELPERS,
        modern="nn.Buffer",
        optional="from torch.nn import Buffer",
        always="nn.Buffer  # missing-name 2.4",
    )


@pytest.mark.parametrize(
    "condition",
    [
        'is_torch_version(">=", "2.5")',
        "_TORCH_GREATER_EQUAL_2_5",
        "new_enough(torch.__version__)",
        '"Buffer" in dir(nn)',
    ],
)
def test_a_version_check_that_cannot_be_followed_gives_no_error(expect, condition):
    expect(f"""
        from another_project import is_torch_version, new_enough, _TORCH_GREATER_EQUAL_2_5
        if {condition}:
            nn.Buffer  # unchecked
        else:
            torch.jit.script  # unchecked
    """)


@pytest.mark.parametrize("refusal", ["raise ImportError", "os.exit(1)"])
def test_a_package_that_refuses_old_releases_leaves_its_modules_unchecked(expect, refusal):
    expect(
        "nn.Buffer  # missing-name 2.4",
        modern__in____init__=f"import os\nfrom . import early\nif torch.__version__ < '2.5':\n    {refusal}\n"
        "from . import late",
        modern__in__early="nn.Buffer  # unchecked 2.4",
        modern__in__late="nn.Buffer",
        modern__in__never_imported="nn.Buffer  # unchecked\ntorch.accelerator  # missing-name 2.5, unchecked 2.4",
        modern__in__inner__in__script="if __name__ == '__main__':\n    nn.Buffer  # unchecked",
        moved__in____init__=f"import os\n{refusal}",
        moved__in__layers="nn.Buffer  # missing-name 2.4",
    )


def test_a_module_whose_import_has_a_guard_that_cannot_be_followed(expect):
    source = """
        from typing import TYPE_CHECKING
        from another_project import TORCH_GREATER_EQUAL_2_5
        if TORCH_GREATER_EQUAL_2_5:
            from . import modern
        if TYPE_CHECKING:
            from . import lazy
    """
    expect(source, modern="nn.Buffer  # unchecked", lazy="nn.Buffer  # missing-name 2.4")


@pytest.mark.parametrize("statement", ["NEW or sys.exit(1)", "self.assertTrue(NEW)", "torch._check(NEW)"])
def test_other_ways_to_write_an_assertion(expect, statement):
    expect(f"""
        import sys
        NEW = torch.__version__ >= "2.5"
        def run(self):
            {statement}
            nn.Buffer
            torch.accelerator  # missing-name 2.5
    """)


def test_a_generator_runs_where_it_is_consumed(expect):
    expect("""
        def later(rows):
            try:
                buffers = (nn.Buffer(row) for row in rows)  # missing-name 2.4
            except AttributeError:
                return []
            return list(buffers)
        def returned(rows):
            try:
                return (nn.Buffer(row) for row in rows)  # missing-name 2.4
            except AttributeError:
                return []
        def at_once(rows):
            try:
                buffers = (nn.Buffer(row) for row in rows)
                return list(buffers), list(nn.Buffer(row) for row in rows)
            except AttributeError:
                return []
    """)


def test_a_tried_import_with_functions_that_use_it(expect):
    expect("""
        try:
            from torch.fft import rfft
            def spectrum(x):
                return rfft(x)
        except ImportError:
            def spectrum(x):
                return torch.rfft(x, 1)
    """)


def test_a_try_does_not_guard_a_callback_that_it_registers(expect):
    expect("""
        def _called():
            torch.jit.trace
        def _registered():
            torch.jit.trace  # missing-name 2.16
        def install(hooks):
            try:
                _called()
                hooks.append(_registered)
            except AttributeError:
                pass
    """)


def test_a_try_does_not_guard_a_function_that_a_helper_installs(expect):
    expect("""
        def _patch(cls):
            def forward(self):
                torch.jit.trace  # missing-name 2.16
            cls.forward = forward
        def install(cls):
            try:
                _patch(cls)
            except AttributeError:
                pass
    """)


def test_isinstance_of_a_stand_in_for_a_missing_class(expect):
    expect("""
        try:
            from torch.distributed.tensor import DTensor
        except ImportError:
            class DTensor: ...
        def gather(x):
            if isinstance(x, DTensor):
                nn.Buffer
            else:
                nn.Buffer  # missing-name 2.4
    """)


def test_a_call_that_refuses_old_releases_and_returns_a_value(expect):
    expect("""
        class Model:
            def capture(self):
                if torch.__version__ < "2.5":
                    raise RuntimeError
                return self.graph
            def export(self):
                graph = self.capture()
                nn.Buffer
                torch.accelerator  # missing-name 2.5
    """)


def test_a_call_in_dead_code_is_no_guarded_call(expect):
    expect("""
        def _score():
            nn.Buffer  # missing-name 2.4
        def evaluate():
            raise NotImplementedError
            _score()
    """)


def test_a_context_manager_may_swallow_what_keeps_its_body_from_returning(expect):
    expect("""
        def retry(work, ignoring):
            with ignoring():
                return work()
            nn.Buffer  # missing-name 2.4
        def guarded(work):
            if torch.__version__ < "2.5":
                with torch.no_grad():
                    return work()
            nn.Buffer
    """)
