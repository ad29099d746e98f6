"""missing-argument, changed-default and deprecated."""

from torch_api_check import check


def test_keywords(expect):
    expect("""
        import functools
        from torch.optim import lr_scheduler
        F.scaled_dot_product_attention(q, q, q, enable_gqa=True)  # missing-argument 2.4
        lr_scheduler.ReduceLROnPlateau(optimizer, verbose=True)  # missing-argument 2.7 to 2.16
        functools.partial(F.scaled_dot_product_attention, enable_gqa=True)  # missing-argument 2.4
        torch.sum(q, dimm=0)  # missing-argument 2.4 to 2.16
        nn.Linear(1, 1, biass=False)  # missing-argument 2.4 to 2.16
    """)


def test_keywords_that_the_parser_of_operators_accepts(expect):
    expect("""
        def compute(x: torch.Tensor):
            torch.sum(input=x, axis=0, keepdims=True, out=x)
            torch.zeros(size=(1,), dtype=None, device="cpu", requires_grad=True, pin_memory=False)
            torch.tensor(data=[1], dtype=None)
            x.to(device="cpu", non_blocking=True, copy=True, memory_format=None)
            x.view(dtype=torch.int32), x.clamp(min=0), torch.cat(tensors=[x], dim=0)
    """)


def test_a_function_that_takes_any_keyword(expect):
    expect('torch.load("f", weights_only=True, encoding="latin1")')


def test_the_constructor_of_a_base_class(expect):
    expect("""
        class Schedule(torch.optim.lr_scheduler.LRScheduler):
            def __init__(self, optimizer):
                super().__init__(optimizer, verbose=False)  # missing-argument 2.7 to 2.16
                super().__init__(optimizer, -1, False)  # missing-argument 2.7 to 2.16
                super().__init__(optimizer, -1)
    """)


def test_a_method_may_be_overridden_with_keywords_of_its_own(expect):
    expect("""
        def run(model: nn.Module):
            model.state_dict(my_option=1), model.train(my_option=1), model(anything=1)
    """)


def test_a_keyword_that_is_tried_or_looked_up_first(expect):
    expect("""
        import inspect
        try:
            F.scaled_dot_product_attention(q, q, q, enable_gqa=True)
        except TypeError:
            pass
        if "verbose" in inspect.signature(torch.optim.lr_scheduler.StepLR).parameters:
            torch.optim.lr_scheduler.StepLR(optimizer, 1, verbose=True)  # unchecked
    """)


def test_changed_default(expect):
    expect("""
        torch.load(path)  # changed-default 2.4 to 2.16
        torch.load(path, weights_only=True)  # no changed-default
        torch.load(path, **options)  # no changed-default
        if torch.__version__ >= "2.6":
            torch.load(path)  # no changed-default
    """)


def test_a_default_that_changed_before_the_range(expect):
    expect("torch.load(path)  # no changed-default", torch=">=2.6")


def test_deprecated_names_the_release_and_the_replacement(expect):
    report = expect("torch.cuda.amp.autocast()  # deprecated 2.4 to 2.8", torch=">=2.2,<=2.8")
    (finding,) = report.findings
    assert finding.message == "`torch.cuda.amp.autocast` was deprecated in 2.4"
    assert finding.advice == "Use `torch.amp.autocast`."
    assert report.exit_status == 0


def test_the_minimum_and_the_uses_that_set_it(expect):
    report = expect("""
        torch.compile
        nn.Buffer  # missing-name
        F.scaled_dot_product_attention(q, q, q, enable_gqa=True)  # missing-argument
        if hasattr(torch, "accelerator"):
            torch.accelerator.is_available()
    """)
    assert report.minimum == "2.5"
    assert [need.name for need in report.needs] == [
        "torch.nn.Buffer",
        "torch.nn.functional.scaled_dot_product_attention(enable_gqa=)",
    ]


def test_the_minimum_may_lie_below_the_range(expect):
    assert expect("torch.compile").minimum == "2.0"
    assert expect("torch.relu").minimum == "1.13"


def test_a_release_whose_cpp_signatures_are_unreadable_follows_its_neighbours(project):
    project({"main.py": "import torch\ntorch.nn.functional.gelu(x, approximate='tanh', aproximate='tanh')\n"})
    (finding,) = check(torch=">=2.6,<=2.8").findings
    assert "aproximate" in finding.message and finding.versions == ("2.6", "2.7", "2.8")


def test_a_default_that_kept_its_meaning(expect):
    source = """
        torch.optim.lr_scheduler.StepLR(optimizer, 5)
        torch.utils.checkpoint.checkpoint(function, x)
        torch.optim.AdamW(parameters), torch.utils.data.DataLoader(rows)
    """
    expect(source, torch=">=1.13")


def test_no_advice_to_pass_a_keyword_that_a_release_lacks(project):
    project({"a.py": "import torch\ntorch.onnx.export(model, inputs, path)\n"})
    advice = {finding.advice for finding in check(torch=">=2.1,<=2.16").findings if "`dynamo`" in finding.message}
    assert advice == {"Check that either value will do. Passing `dynamo` fails on 2.1 to 2.3."}


def test_a_keyword_that_a_signature_hides(expect):
    expect("torch.cuda.memory._record_memory_history(True, trace_alloc_max_entries=10)")


def test_a_class_that_stands_in_for_another_packages(expect):
    expect("torch.hub.tqdm(total=3, desc='steps', leave=False)")


def test_a_flag_that_is_handed_down_from_a_test_for_the_keyword(expect):
    expect(
        """
        import inspect
        def load(model: nn.Module, can_be_strict):
            if can_be_strict:
                model.set_submodule("a", model, strict=True)  # unchecked
            model.set_submodule("a", model, strict=True)  # missing-argument
        def main(model):
            load(model, "strict" in inspect.signature(model.set_submodule).parameters)
    """,
        torch=">=2.5,<=2.16",
    )


def test_keywords_in_a_dictionary(expect):
    expect("""
        NEW = torch.__version__ >= "2.5"
        attend = F.scaled_dot_product_attention
        def written_out(q):
            attend(q, q, q, **{"enable_gqa": True})  # missing-argument 2.4
            attend(q, q, q, **dict(enable_gqa=True))  # missing-argument 2.4
            attend(q, q, q, **({"enable_gqa": True} if NEW else {}))
        def collected(q, grouped):
            options = {"scale": 1}
            if grouped:
                options["enable_gqa"] = True  # missing-argument 2.4
            attend(q, q, q, **options)
        def added_under_a_guard(q, **options):
            if NEW:
                options.update(enable_gqa=True)
            attend(q, q, q, **options)
        def passed_under_a_guard(q):
            options = {"enable_gqa": True}
            return NEW and attend(q, q, q, **options)
        def removed_again(q):
            options = {"enable_gqa": True}
            if not NEW:
                del options["enable_gqa"]
            attend(q, q, q, **options)
    """)


def test_a_function_that_the_project_replaces(expect, write):
    write({"tests/test_load.py": "import torch\ntorch.manual_seed = print"})
    expect(
        """
        torch.save(1, "path", use_dill=True)  # unchecked
        torch.manual_seed(1, use_dill=True)  # missing-argument
        """,
        patches="""
        original = torch.save
        def save(*arguments, use_dill=False): original(*arguments)
        torch.save = save
        """,
    )


def test_a_constructor_call_that_a_subclass_sends_elsewhere(expect):
    expect(
        """
        class Shared(torch.utils.data.Dataset):
            def __init__(self, root):
                super().__init__(root)  # unchecked
        class Alone(torch.utils.data.Dataset):
            def __init__(self, root):
                super().__init__(root)  # missing-argument
        """,
        final="""
        from .main import Alone, Shared
        class Folder:
            def __init__(self, root): ...
        class Images(Shared, Folder): ...
        class Sounds(Folder, Alone): ...
        """,
    )


def test_an_override_through_a_base_in_another_file(expect):
    expect(
        """
        from . import base
        from .base import Encoder, Own
        class First(Encoder):
            def forward(self, src, src_mask=None, src_key_padding_mask=None): ...  # changed-override
        class Second(base.Encoder):
            def forward(self, src, src_mask=None, src_key_padding_mask=None): ...  # changed-override
        class Third(Own):
            def forward(self, src): ...
        """,
        base="""
        class Encoder(nn.TransformerEncoderLayer): ...
        class Own(Encoder):
            def forward(self, *arguments, **keywords): ...
        """,
        torch=">=1.13",
    )


def test_a_later_base_that_inherits_from_the_same_torch_class(expect):
    expect("""
        import transformers
        class Registered(torch.optim.Optimizer): ...
        class Adam(Registered, torch.optim.Adam):
            def __init__(self, groups):
                super().__init__(groups, lr=1)
                super().__init__(groups, rate=1)  # missing-argument
        class Adafactor(Registered, transformers.Adafactor):
            def __init__(self, groups):
                super().__init__(groups, lr=1)  # unchecked
    """)


def test_a_call_of_new_passes_the_class_itself(expect):
    expect("""
        class Weight(nn.Parameter):
            def __new__(cls, data):
                nn.Parameter.__new__(cls, data, True, 1)  # missing-argument
                return nn.Parameter.__new__(cls, data, True), super().__new__(cls, data, True)
    """)
