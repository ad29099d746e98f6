"""`torch-compat init github`: the workflow's text, and its steps run as a runner would run them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tools.actionlint import find_actionlint
from torch_test_utils.compat._init.origin import from_record

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PATH = Path(".github/workflows/torch-compat.yml")
SOURCE = "torch-test-utils @ git+https://example.invalid/infra@1234#subdirectory=packages/torch-test-utils"
EVERYTHING = ("--shards=2", "--cuda-runner=self-hosted,gpu")


@pytest.fixture
def init(project, torch_compat):
    subprocess.run(["git", "init", "--quiet", "--initial-branch=trunk"], check=True)
    project("pyproject.toml", '[tool.torch-compat]\ntorch = ["2.4", "2.10"]\npython = ["3.10", "3.13"]')

    def init(*arguments):
        source = [] if {"--check", "--update"} & set(arguments) else ["--install-from", SOURCE]
        return torch_compat("init", "github", *source, *arguments)

    return init


def load(path=PATH):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def rows(job):
    return load()["jobs"][job]["strategy"]["matrix"]["include"]


def test_each_cell_with_a_wheel_is_a_job_and_only_the_nightly_may_fail(init):
    status, _, err = init()
    jobs = load()["jobs"]
    assert (status, "torch 2.4 has no wheel for Python 3.13" in err) == (0, True)
    assert [(row["torch"], row["python"]) for row in rows("tests")] == [
        ("2.4", "3.10"),
        ("2.10", "3.10"),
        ("2.10", "3.13"),
    ]
    assert [name for name, job in jobs.items() if job.get("continue-on-error")] == ["nightly"]
    assert (jobs["summary"]["needs"], jobs["summary"]["if"]) == (["tests", "nightly"], "always()")
    assert load()[True]["push"] == {"branches": ["trunk"]}  # YAML 1.1 reads the key "on" as true


def test_cuda_and_shards_multiply_the_jobs(init):
    assert init(*EVERYTHING, "--no-nightly")[0] == 0
    assert list(load()["jobs"]) == ["tests", "cuda", "summary"]
    assert [row["name"] for row in rows("cuda")[:2]] == ["torch-2.4-py3.10-cuda-1of2", "torch-2.4-py3.10-cuda-2of2"]
    assert len(rows("tests")) == len(rows("cuda")) == 6


def test_the_workflows_pass_actionlint_and_zizmor(init, project, monkeypatch):
    init()
    init("--no-nightly", "--output=.github/workflows/plain.yml")
    project("sub folder/pyproject.toml", '[tool.setuptools_scm]\n[tool.torch-compat]\ntorch = "2.9"')
    with monkeypatch.context() as inside:
        inside.chdir("sub folder")
        assert init(*EVERYTHING, "--output=../.github/workflows/all.yml")[0] == 0
    files = sorted(PATH.parent.iterdir())
    zizmor = shutil.which("zizmor", path=Path(sys.executable).parent)
    assert len(files) == 3 and zizmor
    for command in ([find_actionlint()], [zizmor, "--offline", "--strict-collection"]):
        done = subprocess.run([*command, *files], capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr


def test_nothing_is_overwritten_unasked(init):
    init()
    assert init()[:2] == (0, f"{PATH} is up to date.\n")
    PATH.write_text("mine", encoding="utf-8")
    for arguments, message in {(): "--force to replace it", ("--update",): "has no matrix rows"}.items():
        status, _, err = init(*arguments)
        assert (status, message in err, PATH.read_text(encoding="utf-8")) == (2, True, "mine")
    assert init("--force")[0] == 0 and rows("tests")


def test_drift_is_noticed_and_an_update_keeps_the_users_edits(init, project):
    init(*EVERYTHING)
    edited = PATH.read_text(encoding="utf-8").replace("timeout-minutes: 120", "timeout-minutes: 5 # ours")
    PATH.write_text(edited, encoding="utf-8", newline="\r\n")
    assert init("--check")[0] == 0

    project("pyproject.toml", '[tool.torch-compat]\ntorch = ["2.10", "2.11"]\npython = "3.13"')
    status, out, _ = init("--check")
    assert (status, PATH.read_text(encoding="utf-8")) == (1, edited)
    assert "it has no job torch-2.11-py3.13-cuda-2of2" in out and "its job torch-2.4-py3.10-1of2 is not in" in out

    assert init("--update")[0] == init("--check")[0] == 0
    assert [row["torch"] for row in rows("cuda")] == ["2.10", "2.10", "2.11", "2.11"]
    assert re.sub(r".*- \{name.*\n", "", PATH.read_text(encoding="utf-8")) == re.sub(r".*- \{name.*\n", "", edited)
    assert PATH.read_bytes().count(b"\r\n") == PATH.read_bytes().count(b"\n")


@pytest.mark.parametrize("style", [None, False])
def test_drift_is_judged_the_same_after_a_formatter_has_rewritten_the_rows(init, project, style):
    init()
    PATH.write_text(yaml.safe_dump(load(), default_flow_style=style, sort_keys=False, width=60), encoding="utf-8")
    assert init("--check")[0] == 0
    project("pyproject.toml", '[tool.torch-compat]\ntorch = "2.10"\npython = "3.13"')
    assert [init(option)[0] for option in ("--check", "--update", "--check")] == [1, 0, 0]
    assert [row["name"] for row in rows("tests") + rows("nightly")] == ["torch-2.10-py3.13", "torch-nightly-py3.13"]


def test_an_update_keeps_what_the_user_has_added_to_the_rows(init, project):
    init()
    text = PATH.read_text(encoding="utf-8").replace('py3.13", torch: "2.10"', 'py3.13", slow: yes, torch: "2.10"')
    PATH.write_text(text.replace("include:\n", "include:\n          - name: ours\n", 1), encoding="utf-8")
    project("pyproject.toml", '[tool.torch-compat]\ntorch = ["2.9", "2.10"]\npython = "3.13"')
    assert init("--update")[0] == 0
    assert [(row["name"], row.get("slow")) for row in rows("tests")] == [
        ("torch-2.9-py3.13", None),
        ("torch-2.10-py3.13", True),
        ("ours", None),
    ]


@pytest.mark.parametrize(
    ("start", "count", "message"),
    [("a: b: c", 1, "not valid YAML"), ("[", 500_000, "more than 64 levels"), ("#", 2_000_000, "larger than 1 MiB")],
)
def test_an_unreadable_workflow_gets_one_line(init, project, start, count, message):
    project(PATH, start * count)
    status, _, err = init("--check")
    assert (status, err.count("\n"), message in err) == (2, 1, True), err


def test_the_users_text_stays_text(init):
    source = './it\'s "here": #1 $(date) é'
    assert init("--install-from", source)[0] == 0
    assert load()["env"] == {"TORCH_COMPAT_SOURCE": source}
    status, _, err = init("--force", "--install-from", "${{ github.token }}")
    assert (status, "cannot go into a workflow as plain text" in err) == (2, True)


@pytest.mark.parametrize(
    ("record", "source"),
    [
        (
            {"url": "https://me:secret@example.invalid/a", "vcs_info": {"vcs": "git", "commit_id": "12"}},
            "git+https://example.invalid/a@12",
        ),
        (
            {"url": "ssh://git@example.invalid/a", "vcs_info": {"vcs": "git", "commit_id": "12"}, "subdirectory": "p"},
            "git+ssh://git@example.invalid/a@12#subdirectory=p",
        ),
        ({"url": "https://example.invalid/a.whl", "archive_info": {}}, "https://example.invalid/a.whl"),
    ],
)
def test_the_jobs_install_from_where_this_copy_came_without_its_password(tmp_path, record, source):
    assert from_record(record, tmp_path) == (f"torch-test-utils @ {source}", None)


def test_a_copy_from_a_local_folder_gives_the_clones_remote_or_a_warning(tmp_path):
    clone, other = tmp_path / "clone", tmp_path / "other"
    (clone / "p").mkdir(parents=True)
    record = {"url": (clone / "p").as_uri(), "dir_info": {}}
    assert from_record(record, clone)[0] == "./p"
    assert "a runner will not have" in from_record(record, other)[1]
    git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for words in ("init -q", "commit -q --allow-empty -m first", "remote add origin git@example.invalid:a/b.git"):
        subprocess.run([*git, *words.split()], check=True)
    pattern = r"torch-test-utils @ git\+ssh://git@example.invalid/a/b.git@[0-9a-f]{40}#subdirectory=p"
    assert re.fullmatch(pattern, from_record(record, other)[0])


@pytest.mark.skipif(sys.platform == "win32", reason="the steps are for Linux")
def test_the_steps_run_and_the_summary_shows_a_job_that_died_while_installing(init, project, wheels, user_variables):
    project("pyproject.toml", f'[tool.torch-compat]\ntorch = ["2.9", "2.10"]\npython = "{PYTHON}"')
    if sys.version_info >= (3, 15):
        pytest.skip("the stand-ins are for releases that have no wheel for this Python")
    project("pytest.ini", "[pytest]")
    project("test_it.py", "def test_it(): pass")
    init("--no-nightly")
    jobs = load()["jobs"]
    project("uv.toml", f"no-index = true\nfind-links = ['{wheels}']")
    variables = user_variables | {"UV_CONFIG_FILE": "uv.toml", "GITHUB_STEP_SUMMARY": "summary.md"}
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"

    def run_steps(job, row):
        for step in jobs[job]["steps"]:
            if "torch-compat " in step.get("run", ""):
                own = {name: row[re.findall(r"matrix\.(\w+)", text)[0]] for name, text in step.get("env", {}).items()}
                subprocess.run(["bash", "-e", "-c", step["run"]], env=variables | own, check=True)

    run_steps("tests", rows("tests")[0])  # and the second job dies before it gets to that step
    assert Path(f"torch-compat-results/{rows('tests')[0]['name']}.json").exists()
    run_steps("summary", {})

    summary = Path("summary.md").read_text(encoding="utf-8")
    assert "2.9.0" in summary and re.search(r"2\.10.*the job died", summary)


def test_it_runs_in_a_merge_queue_and_names_the_setting_that_protects_a_runner(init):
    status, _, err = init("--cuda-runner=self-hosted")
    assert (status, "Require approval for all external contributors" in err) == (0, True)
    assert "merge_group" in load()[True]  # YAML reads the key `on` as a boolean


@pytest.mark.parametrize("source", ["a @ git+https://me:S3CRET@host/a.git", "https://host/a.whl?token=S3CRET"])
def test_a_source_with_a_password_is_refused(init, source):
    status, out, err = init("--install-from", source)
    assert (status, "S3CRET" in out + err, Path(".github").exists()) == (2, False, False)
