"""missing-name: which spellings of a name are followed, and which names are not torch's to answer for."""

import pytest

from torch_api_check import check


def test_added_removed_and_never_there(expect):
    expect("""
        nn.Buffer  # missing-name 2.4
        torch.accelerator.is_available()  # missing-name 2.4 to 2.5
        torch.char  # missing-name 2.4 to 2.16
        @torch.jit.script  # missing-name 2.16
        def double(x):
            return torch.relu(x) * 2
    """)


def test_imports(expect):
    expect("""
        import importlib
        import torch.accelerator  # missing-name 2.4 to 2.5
        from torch.distributed.tensor import DTensor  # missing-name 2.4
        from torch._six import inf  # missing-name 2.4 to 2.16
        from torch.nn import (
            Linear,
            Buffer,  # missing-name 2.4
        )
        from torch.nn.attention.flex_attention import *  # missing-name 2.4
        importlib.import_module("torch.accelerator")  # missing-name 2.4 to 2.5
    """)


def test_a_failed_import_is_reported_once(expect):
    expect("""
        from torch import accelerator  # missing-name
        accelerator.is_available()
    """)


def test_aliases(expect):
    expect(
        """
        import torch as th
        from .compat import nn as layers
        th.accelerator  # missing-name
        layers.Buffer  # missing-name
        jit = torch.jit
        jit.script  # missing-name 2.16
        getattr(nn, "Buffer")  # missing-name
        getattr(nn, "Buffer", None)
        def later():
            return late.Buffer  # missing-name
        import torch.nn as late
        """,
        compat="",
    )


def test_star_import(expect):
    expect("""
        from torch.nn import *
        Linear(1, 1, biass=True)  # missing-argument
        print(Linear)
    """)


def test_shadowed_names(expect):
    expect("""
        def parameters(nn, F):
            return nn.anything, F.anything
        def local():
            nn = object()
            return nn.anything
        def assigned_in_a_loop(items):
            for F in items:
                F.anything
        [nn.anything for nn in ()]
        lambda F: F.anything
        with open("f") as nn:
            nn.anything
    """)


def test_a_module_of_the_project_that_is_called_torch(expect):
    expect("from .torch import anything", torch__in____init__="")


def test_methods_where_the_type_is_evident(expect):
    expect("""
        from typing import Optional
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(1, 1)
            def swap(self):
                self.set_submodule("layer", nn.ReLU())  # missing-name 2.4
                self.layer.set_submodule("a", nn.ReLU())  # missing-name 2.4
                super().set_submodule("layer", nn.ReLU())  # missing-name 2.4
        def annotated(x: torch.Tensor, y: Optional[torch.Tensor], z: "torch.Tensor", net: Net, unknown):
            x.hash_tensor()  # missing-name 2.4 to 2.8
            y.hash_tensor()  # missing-name
            z.hash_tensor()  # missing-name
            net.set_submodule("a", None)  # missing-name
            unknown.hash_tensor()
        nn.Sequential().set_submodule("a", None)  # missing-name
        torch.zeros(1).hash_tensor()  # missing-name
    """)


def test_a_tensor_stays_a_tensor(expect):
    expect("""
        def digest(x: torch.Tensor):
            x.float().detach().hash_tensor()  # missing-name
            x.shape.hash_tensor()
    """)


def test_a_base_class_in_another_module(expect):
    expect(
        """
        from .base import Base, Complete
        class Child(Base):
            def swap(self):
                self.set_submodule("a", None)  # missing-name 2.4
        class Other(Complete):
            def swap(self):
                self.set_submodule("a", None)
        """,
        base="""
        class Base(nn.Module): ...
        class Complete(nn.Module):
            def set_submodule(self, name, module, strict=False): ...
        """,
    )


def test_attributes_of_an_instance_are_not_on_its_class(expect):
    expect("""
        from elsewhere import Mixin
        def read(layer: nn.Linear, module: nn.Module, x: torch.Tensor):
            return layer.weight, layer.in_features, module.training, module.encoder.anything, x.my_tag
        class Mixed(Mixin, nn.Module):
            def swap(self):
                self.set_submodule("a", None)
    """)


def test_annotations(expect):
    expect(
        """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            from torch.distributed.tensor import DTensor
        def evaluated(x: nn.Buffer): ...  # missing-name 2.4
        def quoted(x: "DTensor", y: "nn.Buffer"):
            local: nn.Buffer = x
        def misspelled(x: "nn.module"): ...  # unchecked 2.4 to 2.16
        """
    )


def test_postponed_annotations(project, cli):
    project(
        {"a.py": "from __future__ import annotations\nfrom torch import nn\ndef f(a: nn.Buffer, b: nn.module): ..."}
    )
    status, out, _ = cli("check", "--show-unchecked")
    assert status == 0 and "Did you mean `torch.nn.Module`?" in out and "Left unchecked: 1 use" in out


def test_names_that_others_supply(expect):
    expect("""
        import torch.utils.tensorboard
        from torch.utils.tensorboard import SummaryWriter  # unchecked
        torch.ops.my_library.my_op, torch.ops.aten._sparse_addmm.default, torch.classes.my_library.Thing  # unchecked
        torch.npu.is_available(), torch.hpu.synchronize(), torch.mlu, torch.new_chip.device_count()  # unchecked
        torch.version.hip, torch.distributed.ProcessGroupNCCL, torch.__file__, torch.Tensor.npu
    """)


def test_a_module_with_a_second_import_name(expect):
    expect("from torch.distributed._tensor.experimental import implicit_replication")


def test_a_member_that_every_object_has(expect):
    expect("from torch.distributed.tensor.parallel import ParallelStyle\nParallelStyle.__init__")


def test_a_submodule_that_a_function_hides(expect):
    expect("""
        from torch.autograd.gradcheck import get_numerical_jacobian  # deprecated
        from torch.nn.utils.weight_norm import WeightNorm
        nn.utils.weight_norm(None, dim=0)  # deprecated
    """)


def test_a_name_that_the_project_adds_to_torch(expect):
    expect("nn.Buffer(1)  # unchecked", shim='if not hasattr(nn, "Buffer"):\n    nn.Buffer = lambda x: x')


def test_assignment_fails_only_on_a_setting(expect):
    expect("""
        torch.my_flag = True
        torch._dynamo.config.recompile_limit = 64  # missing-name
    """)


def test_torch_from_a_function_that_imports_it(expect):
    expect(
        """
        from .framework import backend, load
        from . import framework
        th, layers = load()
        def first():
            th.jit.trace  # missing-name 2.16
            layers.Buffer  # missing-name 2.4
            if th.__version__ >= "2.5":
                layers.Buffer
        def second():
            lazy = framework.backend()
            lazy.nn.Buffer  # missing-name 2.4
            pair = load()
            pair.count(None)
        """,
        framework="""
        def load(error=False):
            try:
                import torch
                import torch.nn as nn
                return torch, nn
            except ImportError:
                return None, None
        def backend():
            import torch
            return torch
        """,
    )


def test_a_type_that_isinstance_shows(expect):
    expect("""
        def branch(x):
            if isinstance(x, torch.Tensor):
                x.hash_tensor()  # missing-name 2.4 to 2.8
            else:
                x.hash_tensor()
            x.hash_tensor()
        def early_exit(x, y):
            if not isinstance(x, nn.Module):
                return
            x.set_submodule("a", None)  # missing-name 2.4
            assert isinstance(y, nn.Module)
            y.set_submodule("a", None)  # missing-name 2.4
        def expressions(x):
            isinstance(x, torch.Tensor) and x.hash_tensor()  # missing-name 2.4 to 2.8
            isinstance(x, torch.Tensor) or x.hash_tensor()
            x.hash_tensor() if isinstance(x, torch.Tensor) else 0  # missing-name 2.4 to 2.8
            x.hash_tensor()
    """)


def test_a_submodule_hides_a_name_from_a_star_import(project):
    files = {"__init__": "from .layers import *", "layers": "from torch import nn", "nn": "Own = 1"}
    project({f"demo/{name}.py": text for name, text in {**files, "main": "from . import nn\nnn.Own"}.items()})
    assert check().findings == []


def test_an_annotation_that_stands_for_another_class(expect):
    expect("""
        def symbolic(g: torch.Graph, x: torch.Tensor):
            g.op("Relu", x)  # unchecked
            x.hash_tensor()  # missing-name
        def wait(stream: torch.Stream | None):
            stream.synchronize()
            stream.is_capturing()  # unchecked
            torch.Stream().is_capturing()  # missing-name
    """)


def test_a_base_that_is_no_name_beside_a_star_import(expect):
    expect(
        """
        from .layers import *
        class Typed(Base[int]):
            def __init__(self):
                super().__init__(1)
        """,
        layers="class Base: ...",
    )


@pytest.mark.parametrize("exports", ["__all__ = ['Other']", "__all__ = ()\n__all__ += ['Other']"])
def test_a_star_import_brings_only_the_names_in_all(expect, exports):
    expect(
        "from .layers import ReLU, Other\nReLU(channels=1)\nOther(channels=1)  # missing-argument",
        layers="from .ours import *\nfrom .other import *",
        ours="class ReLU(nn.ReLU):\n    def __init__(self, channels): ...",
        other=f"from torch.nn import ReLU, ReLU as Other\n{exports}",
    )


def test_a_star_import_replaces_an_earlier_import_from_torch(expect):
    expect(
        """
        from torch.nn import ReLU, Dropout
        from .ours import *
        ReLU(channels=1)
        Dropout(channels=1)  # missing-argument
        """,
        ours="class ReLU(nn.ReLU):\n    def __init__(self, channels): ...",
    )


def test_a_star_import_brings_no_private_name(expect):
    expect(
        "from torch.nn import ReLU as _ReLU\nfrom .ours import *\n_ReLU(channels=1)  # missing-argument",
        ours="def _ReLU(channels): ...",
    )


@pytest.mark.parametrize(
    "exports",
    [
        "__all__ = ['x']\ndef export(f):\n    __all__.append(f.__name__)\n    return f",
        "from lib import export\n__all__ = []",
    ],
)
def test_a_star_import_of_names_that_a_decorator_adds_to_all(expect, exports):
    expect(
        "from .compat import *\nif is_new():\n    nn.Buffer",
        compat=f"{exports}\n@export\ndef is_new(): return torch.__version__ >= '2.5'",
    )
