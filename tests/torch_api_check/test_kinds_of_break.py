"""Breaks other than a missing function or keyword: positions, operators, attributes, overrides and hidden modules."""

from torch_api_check._recorder.sources import read_source


def test_too_many_positional_arguments(expect):
    report = expect("""
        class Backwards(torch.utils.data.Sampler[int]):
            def __init__(self, rows):
                super().__init__(rows)  # missing-argument 2.10 to 2.16
                torch.utils.data.Sampler.__init__(self, rows)  # missing-argument 2.10 to 2.16
        F.relu(x, True, 1)  # missing-argument 2.4 to 2.16
        F.relu(x, True, 1, *more)  # missing-argument
        nn.Linear(1, 2, True, None, None, None)  # missing-argument
        nn.Linear(1, 2).train(True, 1)
    """)
    assert report.findings[2].message.endswith("takes at most 2 positional arguments on 2.4 to 2.16, and is given 3")


def test_positional_arguments_that_are_taken(expect):
    expect("""
        import torchvision
        F.relu(x, True)
        F.relu(*many)
        nn.Sequential(a, b, c, d, e, f)
        torch.einsum("a,b,c", a, b, c)
        torch.zeros(1, 2, 3, 4, 5, 6, 7, 8, 9)
        nn.Module.train(model, True)
        torch.utils._pytree.register_pytree_node(Pair, flatten, unflatten)
        torchvision.models.resnet18(True, False)
        class Rows(torch.utils.data.Dataset, Table):
            def __init__(self, rows):
                super().__init__(rows, sort=True)
    """)


def test_operators_and_overloads(expect):
    report = expect("""
        aten = torch.ops.aten
        aten.prod.dim_Dimname  # missing-name 2.13 to 2.16
        aten._safe_softmax.default(x, 0)  # missing-name 2.4
        aten.add.Tensr  # missing-name 2.4 to 2.16
        aten.add.Tensor(x, x).shape, aten.add.overloads(), aten.add.Tensor._schema, aten.__and__.Tensor, aten.name
        if hasattr(aten.prod, "dim_Dimname"):
            aten.prod.dim_Dimname
        if hasattr(aten, "_safe_softmax"):
            aten._safe_softmax.default
        torch.ops.my_library.kernel(x)  # unchecked
    """)
    assert report.findings[-1].advice == "Did you mean `torch.ops.aten.add.Tensor`?"


def test_attributes_that_constructors_set(expect):
    expect(
        """
        from torch.optim.lr_scheduler import StepLR
        schedule = StepLR(optimizer, 5)
        schedule.verbose  # missing-name 2.7 to 2.16
        schedule.step_size, schedule.added_by_the_user
        if hasattr(schedule, "verbose"):
            schedule.verbose  # unchecked
        class Warm(StepLR):
            def report(self):
                return self.verbose  # missing-name 2.7 to 2.16
        """,
        setting="""
        class Loud(torch.optim.lr_scheduler.StepLR):
            def report(self):
                self.verbose = True
                return self.verbose
        def make_loud(schedule: torch.optim.lr_scheduler.StepLR):
            schedule.verbose = True
            return schedule.verbose  # unchecked
        """,
    )


def test_an_override_that_lacks_an_added_parameter(expect):
    report = expect("""
        class Layer(nn.TransformerEncoderLayer):
            def forward(self, src, src_mask=None, src_key_padding_mask=None):  # changed-override 2.4 to 2.16
                return src
        class Deeper(Layer):
            def forward(self, src):
                return src
        class Named(nn.TransformerEncoderLayer):
            def forward(self, src, *, is_causal=False): ...
        class Renamed(nn.TransformerEncoderLayer):
            def forward(self, x, mask, padding, causal): ...
        class Open(nn.TransformerEncoderLayer):
            def __init__(self): ...
            def forward(self, src, **options): ...
        class Plain(nn.Module):
            def forward(self, x): ...
            def _apply(self, fn): ...  # changed-override
    """)
    first = report.findings[0]
    assert "gained `is_causal` in 2.0" in first.message
    assert first.place.source[first.place.column - 1 : first.place.end_column - 1] == "forward"
    assert report.exit_status == 0


def test_an_override_is_fine_before_the_parameter_came(expect):
    expect("class Plain(nn.Module):\n    def _apply(self, fn): ...\n", torch="<=2.0")


def test_a_function_that_was_a_module_at_first(expect):
    report = expect(
        """
        from torch._higher_order_ops import associative_scan  # missing-name 2.3
        associative_scan(add, x, 0)  # missing-name 2.4 to 2.6
        """,
        torch=">=2.3,<=2.16",
    )
    assert report.minimum == "2.7"
    assert report.findings[0].advice == "Guard it, or require torch>=2.7."
    assert report.findings[1].advice == "Write `from torch._higher_order_ops.associative_scan import associative_scan`."


def test_a_module_that_a_function_hides(expect):
    expect("""
        import importlib
        from torch.nn.utils.spectral_norm import SpectralNorm
        from torch._higher_order_ops.associative_scan import associative_scan_op
        import torch._higher_order_ops.associative_scan as scan
        scan.associative_scan_op  # missing-name 2.7 to 2.16
        nn.utils.spectral_norm.SpectralNorm  # missing-name 2.4 to 2.16
        importlib.import_module("torch.nn.utils.spectral_norm").SpectralNorm
        SpectralNorm.apply, nn.utils.spectral_norm(layer), nn.utils.spectral_norm.__name__
    """)


def test_a_base_class_in_its_usual_spellings(expect):
    expect(
        """
        from .base import Schedule
        try:
            from torch.optim.lr_scheduler import LRScheduler
        except ImportError:
            from torch.optim.lr_scheduler import _LRScheduler as LRScheduler
        class Old(Schedule):
            def __init__(self, optimizer):
                super(Old, self).__init__(optimizer, 1, verbose=True)  # missing-argument 2.7 to 2.16
        class Tried(LRScheduler):
            def __init__(self, optimizer):
                super().__init__(optimizer, -1, False)  # missing-argument 2.7 to 2.16
        """,
        base="class Schedule(torch.optim.lr_scheduler.StepLR): ...",
    )


def test_names_in_strings(expect):
    expect("""
        import importlib, sys
        from unittest import mock
        mock.patch("torch.nn.Buffer")  # missing-name 2.4
        mock.patch.object(nn, "Buffer")  # missing-name 2.4
        mock.patch("torch.nn.Buffer", create=True), importlib.import_module("torch.")
        sys.modules["torch._six"] = importlib
        from torch._six import inf  # unchecked
    """)


def test_an_attribute_that_torch_sets_from_outside_its_class(expect):
    source = """
        class Schedule(torch.optim.lr_scheduler.StepLR):
            def get_lr(self):
                self._get_lr_called_within_step
                self.verbose  # missing-name 2.7 to 2.16
    """
    expect(source, torch=">=2.0,<=2.16")


def test_an_operator_that_the_project_defines(expect):
    expect("""
        torch.library.Library("aten", "FRAGMENT").define("_ours.out(Tensor x, *, Tensor(a!) out) -> Tensor(a!)")
        torch.ops.aten._ours.out  # unchecked
        torch.ops.aten._nobodys  # missing-name
    """)


def test_bases_are_searched_in_pythons_order(expect):
    expect("""
        import abc
        class Interface(abc.ABC, nn.Linear): ...
        class Base(abc.ABC):
            def __init__(self, tables): ...
        class Both(Interface, Base):
            def __init__(self):
                super().__init__(tables=1)
    """)


def test_an_attribute_that_a_constructor_sets_under_a_long_annotation(expect, tmp_path):
    expect("torch.ao.quantization.QConfigMapping().object_type_qconfigs")
    path = tmp_path / "source.py"
    path.write_text("class A:\n  def __init__(self):\n    self.table: dict[\n      str, int\n    ] = {}\n")
    assert read_source(path).constructed == {"A": {"table"}}
