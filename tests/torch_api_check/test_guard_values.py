"""A guard's value is followed through the statements that compute it. nn.Buffer came in 2.5."""

import textwrap

import pytest

# Each sets NEW to whether torch is 2.5 or later.
COMPUTATIONS = {
    "starred unpacking": """
        MAJOR, MINOR, *REST = torch.__version__.split(".")
        NEW = (int(MAJOR), int(MINOR)) >= (2, 5)
    """,
    "augmented assignment": """
        NUMBER = int(torch.__version__.split(".")[0]) * 100
        NUMBER += int(torch.__version__.split(".")[1])
        NEW = NUMBER >= 205
    """,
    "a list that grows": """
        NAMES = ["Linear"]
        if torch.__version__ >= "2.5":
            NAMES.append("Buffer")
        NEW = "Buffer" in NAMES
    """,
    "a dict that is filled by key": """
        HAS = {}
        HAS["buffer"] = hasattr(nn, "Buffer")
        NEW = HAS["buffer"]
    """,
    "a list that a loop fills": """
        PARTS = []
        for part in torch.__version__.split(".")[:2]:
            PARTS.append(int(part))
        NEW = PARTS >= [2, 5]
    """,
    "a loop that returns": """
        def has_all(*names):
            for name in names:
                if not hasattr(nn, name):
                    return False
            return True
        NEW = has_all("Linear", "Buffer")
    """,
    "an assertion that is caught": """
        try:
            assert torch.__version__ >= "2.5"
            NEW = True
        except AssertionError:
            NEW = False
    """,
    "a suppressed error": """
        import contextlib
        NEW = False
        with contextlib.suppress(ImportError):
            from torch.nn import Buffer
            NEW = True
    """,
    "an inner function": """
        def is_new():
            def minor():
                return int(torch.__version__.split(".")[1])
            return minor() >= 5
        NEW = is_new()
    """,
    "branches that agree": """
        import os
        if os.environ.get("QUICK"):
            NEW = hasattr(nn, "Buffer")
        else:
            NEW = torch.__version__ >= "2.5"
    """,
}
USES = """
if NEW:
    nn.Buffer
else:
    nn.Buffer  # missing-name 2.4
"""


@pytest.mark.parametrize("source", COMPUTATIONS.values(), ids=COMPUTATIONS)
def test_each_branch_gets_exactly_its_releases(expect, source):
    expect(textwrap.dedent(source) + USES)


@pytest.mark.parametrize(
    "source",
    [
        """
        NEW = False
        def set_up():
            global NEW
            NEW = torch.__version__ >= "2.5"
        def build():
            if NEW:
                nn.Buffer  # unchecked
        """,
        """
        def build(use_buffer):
            if use_buffer and torch.__version__ < "2.5":
                use_buffer = False
            if use_buffer:
                nn.Buffer  # unchecked
        """,
        """
        def _build(fancy):
            if fancy:
                nn.Buffer  # unchecked
        _build(torch.__version__ >= "2.5")
        """,
        """
        NEW = False
        for name in dir(nn):
            if name == "Buffer":
                NEW = True
                break
        if NEW:
            nn.Buffer  # unchecked
        """,
    ],
    ids=[
        "set by a function",
        "turned off on old torch",
        "passed as an argument",
        "a loop that breaks",
    ],
)
def test_a_guard_that_cannot_be_followed_exactly_gives_no_alarm(expect, source):
    expect(source)


def test_the_checked_code_is_never_run(expect, tmp_path):
    expect("""
        import os
        def is_torch_new():
            open("ran", "w").close()
            os.mkdir("ran")
            return torch.__version__ >= "2.5"
        if is_torch_new():
            nn.Buffer
    """)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "body",
    [
        "while True: pass",
        "return is_torch_new() and is_torch_new()",
        "return len(torch.__version__ * 10**10) > 9**9**9",
        'return re.match("(.*)*x", torch.__version__ + "a" * 99)',
        'return re.match("(((.*)*)*)*x", torch.__version__ + "aaaaaaaa")',
    ],
)
def test_a_helper_that_would_never_finish(expect, body):
    expect(f"""
        import re
        def is_torch_new():
            {body}
        if is_torch_new():
            pass
        nn.Buffer  # missing-name 2.4
    """)
