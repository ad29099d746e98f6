"""With the setting from the manual, sure-release refuses a wheel that allows a torch on which it does not load."""

import re
import zipfile

from tests.sure_release.repos import Repo, pyproject
from tests.torch_api_check.wheel_helpers import NEW_ABI, compile_library, needs_gcc
from tools.workspace import ROOT


@needs_gcc
def test_a_dry_run_fails_until_the_requirement_is_the_suggested_one(tmp_path):
    (settings,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/torch-api-wheel.md").read_text("utf-8"), re.DOTALL)
    # sure-release installs the wheel with its requirements, and an empty torch saves gigabytes.
    (index := tmp_path / "index").mkdir()
    with zipfile.ZipFile(index / "torch-2.8.0-py3-none-any.whl", "w") as torch:
        torch.writestr("torch-2.8.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.8.0\n")
        torch.writestr("torch-2.8.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        torch.writestr("torch-2.8.0.dist-info/RECORD", "")
    offline = {"UV_DEFAULT_INDEX": index.as_uri(), "UV_FIND_LINKS": str(index), "UV_OFFLINE": "1", "UV_NO_CONFIG": "1"}
    offline |= dict.fromkeys(["UV_TORCH_BACKEND", "UV_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL"])

    def project(requirement):
        more = f'dependencies = ["{requirement}"]\n[tool.setuptools.package-data]\ndemo = ["*.so"]\n{settings}'
        return {"pyproject.toml": pyproject(more=more, backend="setuptools")}

    repo = Repo.create(tmp_path / "repo")
    repo.add_package()
    compile_library(tmp_path / "_C.so", [NEW_ABI]).rename(repo.path / "src/demo/_C.so")
    repo.commit(files=project("torch>=2.4"))
    output = repo.error(**offline)
    assert "`torch>=2.4` allows torch 2.4 to 2.6, which cannot load it" in output and repo.dist == {}

    repo.commit(files=project(re.search(r"Require this instead: (\S+)", output)[1]))
    repo.release(**offline)
    assert "demo/_C.so" in repo.wheel()
