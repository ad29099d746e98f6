import re
import sys
from xml.etree import ElementTree

import pytest
import torch

from tests.torch_test_utils.memory.helpers import N, tensor
from torch_test_utils import MeasurementError, measure_memory


@pytest.fixture(scope="module")
def spike():
    """One large allocation among many more events than the picture has columns."""
    with measure_memory() as m:
        for index in range(1500):
            torch.empty(N)
            if index == 700:
                with torch.profiler.record_function("<a & $b$>"):
                    torch.get_rng_state()
                torch.zeros(256 * N)
    return m


def test_the_svg_names_its_bands_and_loses_no_spike(spike, tmp_path):
    path = tmp_path / "new" / "timeline.svg"
    spike.save_timeline(path)
    svg = ElementTree.parse(path)
    labels = {text.text: float(text.get("y")) for text in svg.findall(".//{*}text")}
    assert "cpu: peak 1.00 MiB (1,048,576 B), retained 0 B" in labels
    assert any(re.fullmatch(r"aten::zeros at .*test_timeline\.py:\d+ \(1\.00 MiB at the peak\)", t) for t in labels)
    assert any(label.startswith("<a & $b$> at ") for label in labels)
    bands = [band.get("d") for band in svg.findall(".//{*}path[@fill]")]
    highest = min(float(y) for band in bands for y in re.findall(r"V([\d.]+)", band))
    assert highest == pytest.approx(labels["1.00 MiB"], abs=5)
    assert path.stat().st_size < 100_000


def test_small_origins_share_a_band(tmp_path):
    x = torch.ones(N)
    with measure_memory() as m:
        _ = [x.abs(), x.neg(), x.exp(), x.log(), x.sin(), x.cos(), x.tan(), x.erf(), x.sum(), x.max()]
    m.save_timeline(tmp_path / "timeline.svg")
    assert ">2 more (8 B at the peak)<" in (tmp_path / "timeline.svg").read_text()


def test_other_formats_come_from_matplotlib(spike, tmp_path):
    pytest.importorskip("matplotlib")
    spike.save_timeline(str(tmp_path / "timeline.png"))
    assert (tmp_path / "timeline.png").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_the_error_points_to_svg(spike, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs matplotlib.*timeline\.svg"):
        spike.save_timeline(tmp_path / "timeline.png")


def test_there_must_be_a_format_and_something_to_draw(spike, tmp_path):
    with pytest.raises(ValueError, match="needs a suffix"):
        spike.save_timeline(tmp_path / "timeline")
    with measure_memory(device="cuda") as m:
        tensor()
    with pytest.raises(MeasurementError, match="no timeline"):
        m.save_timeline(tmp_path / "timeline.svg")
