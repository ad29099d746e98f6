"""The range of releases, [tool.torch-api], and ignore comments."""

import pytest

from torch_api_check import CheckError, check

EVERYWHERE = "import torch\ntorch.char\n"


def checked_releases(**options):
    return check(**options).findings[0].versions


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": '[project]\ndependencies = ["torchvision>=0.1", "Torch[opt-einsum] >=2.4, <2.6"]'},
        {"pyproject.toml": '[project]\ndependencies = ["torch"]\n[tool.torch-api]\ntorch = ">=2.4,<=2.5"'},
        {"pyproject.toml": '[project.optional-dependencies]\ntorch = ["torch>=2.4,<2.6"]'},
        {"pyproject.toml": '[tool.poetry.dependencies]\ntorch = { version = "~2.4 || ~2.5" }'},
        {"pyproject.toml": '[tool.setuptools.dynamic]\ndependencies.file = "deps"', "deps": "torch>=2.4,<2.6"},
        {"setup.cfg": "[options]\ninstall_requires =\n    numpy\n    torch>=2.4,<2.6\n"},
        {"setup.cfg": "[options]\ninstall_requires = file: deps\n", "deps": "torch>=2.4,<2.6"},
        {"setup.py": 'setup(keywords=["torch"], install_requires=["torch>=2.4,<2.6"])'},
        {"requirements.txt": "# torch==1.13\ntorch>=2.4,<2.6  # why\n", "requirements-docs.txt": "torch==2.0.1"},
        {"requirements.txt": "-r deps/core.txt\n", "deps/core.txt": "-r ../requirements.txt\ntorch>=2.4,<2.6"},
        {"requirements.txt": "torch==2.4.1+cpu; os_name == 'nt' \\\n  --hash=sha256:0\ntorch~=2.5.0; os_name != 'nt'"},
        {"requirements/base.txt": "torch>=2.4,<2.6\r\n".encode("utf-8-sig")},
        {"requirements.txt": "torch>=2.4,<2.6\r\n".encode("utf-16")},
    ],
)
def test_the_declared_requirement_is_the_range(write, files):
    write(files | {"a.py": EVERYWHERE})
    assert checked_releases() == ("2.4", "2.5")


def test_with_no_requirement_it_says_so_and_checks_all(write, cli):
    write({"a.py": EVERYWHERE})
    assert checked_releases()[:2] == ("1.13", "2.0")
    assert "Found no torch requirement, so checked all releases (1.13 to " in cli("check").out


def test_each_project_of_a_repository_has_its_own_range(write):
    write({"pyproject.toml": "", "a/a.py": EVERYWHERE, "b/b.py": EVERYWHERE})
    write({"a/setup.py": "setup(install_requires='torch==2.4.*')"})
    write({"b/setup.py": "setup(install_requires='torch==2.5.*')"})
    assert [finding.versions for finding in check().findings] == [("2.4",), ("2.5",)]


@pytest.mark.parametrize(
    ("spec", "releases"),
    [("2.4", "2.4"), ("==2.4", "2.4"), (">2.4,<=2.5", "2.5"), (">2.4.0,<2.6", "2.4 2.5"), ("torch<2", "1.13")],
)
def test_two_parts_mean_a_whole_minor(project, spec, releases):
    project({"a.py": EVERYWHERE})
    assert checked_releases(torch=spec) == tuple(releases.split())


@pytest.mark.parametrize(("spec", "message"), [("=>2.4", "not a version range"), (">=9", "no known torch release")])
def test_a_bad_range(project, cli, spec, message):
    project({"a.py": EVERYWHERE})
    run = cli("check", "--torch", spec)
    assert (run.status, run.out) == (2, "") and message in run.err


def test_exclude(write, cli):
    write({"pyproject.toml": '[tool.torch-api]\nexclude = ["vendor", "docs/*.py", "*_pb2.py"]'})
    write(dict.fromkeys(["a/vendor/x.py", "docs/x.py", "a/x_pb2.py", "a/docs/kept.py"], EVERYWHERE))
    assert [finding.place.path.name for finding in check().findings] == ["kept.py"]
    # pre-commit names the files of a commit, whatever the settings say.
    assert cli("check", "docs/x.py").status == 0


@pytest.mark.parametrize(
    ("setting", "rules"),
    [('select = ["missing-name"]', ["missing-name"]), ('ignore = ["missing-name"]', ["changed-default"])],
)
def test_rules(write, setting, rules):
    write({"pyproject.toml": f"[tool.torch-api]\n{setting}", "a.py": EVERYWHERE + "torch.load(f)"})
    assert [finding.rule for finding in check().findings] == rules


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("torch = 2.10", "in quotes"),
        ('excludes = ["a"]', "no setting 'excludes'"),
        ('exclude = "a"', "must be a list"),
        ('ignore = ["dead"]', "no rule 'dead'"),
        ("torch = ", "cannot read"),
        ('recordings = ["gone.zip"]', "torch-api record"),
    ],
)
def test_bad_settings(write, setting, message):
    write({"pyproject.toml": f"[tool.torch-api]\n{setting}", "a.py": ""})
    with pytest.raises(CheckError, match=message):
        check()


def test_ignore_comments(expect):
    report = expect("""
        nn.Buffer  # torch-api: ignore[missing-name]
        nn.Buffer  # noqa: B018  # torch-api: ignore[deprecated, missing-name]
        torch.accelerator  # torch-api: ignore
        print(  # torch-api: ignore[missing-name]
            nn.Buffer,
        )
        torch.char  # torch-api: ignore[deprecated]  # missing-name
    """)
    assert report.minimum == "1.13"


def test_a_string_is_no_comment(expect):
    expect("""
        print(torch.char, "# torch-api: ignore")  # missing-name
    """)


@pytest.mark.parametrize("paths", [[], ["sub"], ["sub/a.py", "sub/old/b.py"], ["ok.py", "sub/a.py", "sub/old/b.py"]])
def test_a_subprojects_table_holds_whatever_is_named(write, paths):
    table = '[tool.torch-api]\ntorch = "2.4"\nexclude = ["old"]\nignore = ["deprecated"]'
    write({"pyproject.toml": '[project]\ndependencies = ["torch>=2.8"]', "sub/pyproject.toml": table, "ok.py": ""})
    write({"sub/a.py": f"{EVERYWHERE}torch.cuda.amp.autocast", "sub/old/b.py": EVERYWHERE})
    assert [(finding.place.path.name, finding.versions) for finding in check(paths).findings] == [("a.py", ("2.4",))]


def test_a_bare_torch_in_a_subfolder_keeps_the_projects_range(write):
    write({"pyproject.toml": '[project]\ndependencies = ["torch==2.8.*"]', "examples/a.py": EVERYWHERE})
    write({"examples/setup.py": "setup(install_requires=['torch'])", "examples/requirements.txt": "torch"})
    assert checked_releases() == checked_releases(paths=["examples/a.py"]) == ("2.8",)
