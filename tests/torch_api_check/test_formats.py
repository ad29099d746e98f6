"""What the command prints."""

import json
import os
import subprocess
import sys

import pytest

SOURCE = """\
    import torch
    x = torch.nn.Buffer(1)
    y = torch.nn.Buffer(2)
    torch.load(f)
"""
# A wrong check is quoted in its message.
HOSTILE = 'import torch\nstr(torch.__version__ or "\x1b[2J%0A::error::[a](b){0}##[x]") >= "2.5"\n'


def test_text(project, cli):
    project({"a.py": SOURCE})
    assert cli("check") == (
        1,
        """\
note[changed-default]: The default of `weights_only` in `torch.load` is False on 2.4 to 2.5 and True on 2.6 to 2.16
 --> a.py:4:1
  |
4 | torch.load(f)
  | ^^^^^^^^^^
help: Pass `weights_only` explicitly.

error[missing-name]: `torch.nn.Buffer` was added in 2.5
 --> a.py:2:5
  |
2 | x = torch.nn.Buffer(1)
  |     ^^^^^^^^^^^^^^^
  also a.py:3:5
help: Guard it, or require torch>=2.5.

Checked against torch 2.4 to 2.16 (torch>=2.4,<=2.16, from pyproject.toml).
Found 2 errors and 1 note in 1 file.
Minimum torch: 2.5, for
  torch.nn.Buffer at a.py:2:5 and 1 other place
""",
        "",
    )


def test_json(project, cli):
    project({"a.py": SOURCE})
    document = json.loads(cli("check", "--format=json").out)
    assert {**document, "findings": document["findings"][:1]} == {
        "format": 1,
        "minimum": "2.5",
        "unchecked": [],
        "findings": [
            {
                "path": "a.py",
                "line": 2,
                "column": 5,
                "end_line": 2,
                "end_column": 20,
                "rule": "missing-name",
                "fix": None,
                "name": "torch.nn.Buffer",
                "versions": ["2.4"],
                "message": "`torch.nn.Buffer` was added in 2.5. Guard it, or require torch>=2.5.",
            }
        ],
    }


def test_github(project, cli):
    project({"a,b.py": SOURCE})
    lines = cli("check", "--format=github").out.splitlines()
    assert lines[0].startswith("::error file=a%2Cb.py,line=2,col=5,endColumn=20,title=torch-api (missing-name)::`torch")
    assert lines[2].startswith("::notice file=a%2Cb.py,line=4,")


def test_sarif(project, cli):
    project({"a b.py": SOURCE, "bad.py": "("})
    (run,) = json.loads(cli("check", "--format=sarif").out)["runs"]
    assert [(result["ruleId"], result["level"]) for result in run["results"]][1:] == [
        ("missing-name", "error"),
        ("changed-default", "note"),
    ]
    assert run["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%20b.py"},
        "region": {"startLine": 2, "startColumn": 5, "endLine": 2, "endColumn": 20},
    }
    assert run["invocations"][0]["executionSuccessful"] is False


def test_source_text_stays_text(project, cli):
    project({"a.py": HOSTILE})
    assert "\x1b" not in cli("check").out
    (annotation,) = [line for line in cli("check", "--format=github").out.splitlines() if line.startswith("::")]
    assert "%250A::error" in annotation and "##[" not in annotation
    (result,) = json.loads(cli("check", "--format=sarif").out)["runs"][0]["results"]
    assert r"\[a\](b){{0}}" in result["message"]["text"]


@pytest.mark.parametrize("format", ["text", "json", "github", "sarif"])
@pytest.mark.parametrize(("source", "status"), [("torch.relu", 0), ("torch.load(f)", 0), ("torch.char", 1), ("(", 2)])
def test_exit_status(project, cli, format, source, status):
    project({"a.py": f"import torch\n{source}"})
    assert cli("check", "--format", format).status == status


def test_sarif_has_the_fields_that_github_requires(project, cli):
    project({"a.py": SOURCE})
    document = json.loads(cli("check", "--format=sarif").out)
    (run,) = document["runs"]
    assert document["$schema"].endswith("sarif-2.1.0.json")
    for rule in run["tool"]["driver"]["rules"]:
        assert all(rule[key]["text"] for key in ("shortDescription", "fullDescription", "help"))
    fingerprints = [result["partialFingerprints"] for result in run["results"]]
    assert len(set(map(str, fingerprints))) == 3
    project({"a.py": f"\n\n{SOURCE}"})
    (moved,) = json.loads(cli("check", "--format=sarif").out)["runs"]
    assert [result["partialFingerprints"] for result in moved["results"]] == fingerprints


def test_paths_for_github_are_from_the_root_of_the_repository(project, cli, monkeypatch):
    subprocess.run(["git", "init", "--quiet"], check=True)
    project({"sub/a.py": SOURCE})
    monkeypatch.chdir("sub")
    assert cli("check", "--format=github").out.startswith("::error file=sub/a.py,")
    assert '"uri": "sub/a.py"' in cli("check", "--format=sarif").out
    assert "--> a.py:2:5" in cli("check").out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk(project):
    project({"a.py": SOURCE})
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "torch_api_check", "check"], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, done.stderr) == (2, "torch-api: error: cannot use the output: No space left on device.\n")
