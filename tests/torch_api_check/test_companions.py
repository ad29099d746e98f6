"""torchvision and torchaudio, on torch's timeline."""

from torch_api_check import check
from torch_api_check._data.api import COMPANIONS, Api


def test_every_release_was_recorded_whole():
    api = Api()
    for name in [*((package,) for package in COMPANIONS), ("torch", "ops", "aten", "add", "Tensor")]:
        assert api.timeline.describe(api.timeline.recorded & ~api.lookup(name).present) == "", name
    assert api.header("torch/extension.h") == (api.timeline.recorded, 0)


def test_names_and_keywords(expect):
    report = expect(
        """
        import torchaudio
        import torchvision.transforms as T
        from torchvision.transforms.functional_tensor import rgb_to_grayscale  # missing-name 2.2 to 2.16, deprecated
        from torchvision.ops import nms, nsm  # missing-name 2.0 to 2.16
        torchaudio.info  # missing-name 2.9 to 2.16, deprecated
        T.Resize(2, antialiass=True)  # missing-argument, changed-default
        T.Compose([T.Resize(2, antialias=True)]), torchaudio.load(path)
        """,
        torch=">=2.0,<=2.16",
    )
    first = next(finding for finding in report.findings if finding.is_error)
    assert first.message.endswith("was removed in torchvision 0.17 (torch 2.2)")


def test_guards(expect):
    expect("""
        import torchaudio
        from packaging.version import Version
        if hasattr(torchaudio, "info"):
            torchaudio.info  # deprecated
        if Version(torchaudio.__version__) < Version("2.9"):
            torchaudio.info  # deprecated
        if Version(torchaudio.__version__) < Version("2.10"):
            torchaudio.info  # missing-name 2.9, deprecated
        if Version(torchaudio.__version__) >= Version("0.9"): ...
        try:
            from torchaudio import AudioMetaData  # deprecated
        except ImportError:
            AudioMetaData = None
        try:
            from torchvision.transforms.functional import resize
        except ImportError:
            from torchvision.transforms.functional_tensor import resize
    """)


def test_the_version_of_torchvision(expect):
    expect("""
        import importlib.metadata, torchvision
        from packaging.version import Version
        if Version(importlib.metadata.version("torchvision")) >= Version("0.20"):
            nn.Buffer
            torch.accelerator  # missing-name 2.5
        if float(torchvision.__version__[:3]) < 0.7: ...  # wrong-check
        if torchvision.__version__ >= "0.20": ...
    """)


def test_a_companion_may_not_be_installed(expect):
    expect("""
        try:
            import torchvision
            from torchvision.ops import nms
            HAS_VISION = True
        except ImportError:
            HAS_VISION = False
            nn.Buffer  # missing-name 2.4
        if HAS_VISION:
            nn.Buffer  # missing-name 2.4
        else:
            nn.Buffer  # missing-name 2.4
    """)


def test_a_project_with_its_own_module_of_that_name(project):
    project({"torchaudio/__init__.py": "def info(): ...", "use.py": "import torchaudio\ntorchaudio.info()"})
    assert check().findings == []


def test_history(cli):
    assert "the torchaudio for torch 1.13 to 2.8" in cli("history", "torchaudio.info").out
