"""What a release of torch-api wrote still loads, and today's findings still have what it promised."""

import json
import pickle
import subprocess
import sys

import torch_api_check
from tests.stored import samples


def torch_api(*arguments, cwd):
    command = [sys.executable, "-m", "torch_api_check", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8")


def test_a_recording(stored_with_plans, tmp_path):
    """It is of torch 2.3, which lacks a name that every release in the range has."""
    recording = stored_with_plans / "api/recording.zip"
    (tmp_path / "model.py").write_text("import torch\ntorch.nn.RMSNorm(4)\ntorch.nn.LayerNorm(4, bias=False)\n")
    (finding,) = torch_api_check.check([tmp_path], torch=">=2.4", recordings=[recording]).findings
    assert (finding.name, finding.versions) == ("torch.nn.RMSNorm", ("2.3.1+cu121",))
    changes = torch_api("diff", "2.3.1+cu121", "2.4", "model.py", "--recording", recording, cwd=tmp_path)
    assert "torch.nn.RMSNorm: added" in changes.stdout


def test_findings_keep_their_keys_and_values(stored_with_plans, tmp_path):
    then = json.loads((stored_with_plans / "api/findings.json").read_bytes())
    samples.write_checked_project(tmp_path)
    now = json.loads(torch_api("check", "--format=json", cwd=tmp_path).stdout)
    assert (now["format"], now["minimum"]) == (then["format"], then["minimum"])
    for old, new in zip(then["findings"], now["findings"], strict=True):
        assert {key: new[key] for key in old} == old | {"message": new["message"]}


def test_a_pickled_report(stored_with_plans):
    then = json.loads((stored_with_plans / "api/findings.json").read_bytes())
    report = pickle.loads((stored_with_plans / "pickles/api-report.pickle").read_bytes())
    assert (report.minimum, report.exit_status, report.files) == (then["minimum"], 1, 2)
    assert [(each.rule, each.place.line) for each in report.findings] == [
        (each["rule"], each["line"]) for each in then["findings"]
    ]
    assert "RMSNorm" in repr(report) and pickle.loads(pickle.dumps(report)) == report
