"""The scheduled check that torch-api's database has the newest torch, against an index in a folder."""

import sys
import zipfile

import pytest

from tests.sure_release.repos import run
from tools.api_database import companions
from tools.workspace import ROOT


@pytest.mark.parametrize(
    ("versions", "status", "message"),
    [
        (["2.9.1", "2.16.7", "2.99.0rc1"], 0, "has torch 2.16"),
        (["2.16.0", "2.99.0"], 1, "nox -s api-database -- 2.99"),
        ([], 1, "Asking the package index"),
    ],
)
def test_it_fails_when_a_minor_exists_that_the_database_lacks(tmp_path, versions, status, message):
    (project := tmp_path / "index" / "torch").mkdir(parents=True)
    for version in versions:
        with zipfile.ZipFile(project / f"torch-{version}-py3-none-any.whl", "w") as wheel:
            metadata = f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n"
            wheel.writestr(f"torch-{version}.dist-info/METADATA", metadata)
    (project / "index.html").write_text("".join(f'<a href="{f.name}">{f.name}</a>' for f in project.iterdir()))
    index = {"UV_DEFAULT_INDEX": project.parent.as_uri(), "UV_NO_CONFIG": "1"}
    index |= dict.fromkeys(["UV_TORCH_BACKEND", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS"])
    done = run(sys.executable, "-m", "tools.api_database", cwd=ROOT, check=False, UV_CACHE_DIR=str(tmp_path), **index)
    assert done.returncode == status and message in done.stdout


def test_companions_of_a_later_torch_are_kept_out():
    assert companions("1.13") == ["torchvision<0.15", "torchaudio<0.14"]
    assert companions("2.4") == ["torchvision<0.20", "torchaudio<2.5"]
