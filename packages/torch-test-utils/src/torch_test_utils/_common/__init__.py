"""The modules of the repository's common/ folder. A build copies them here, so edit the originals."""

from pathlib import Path

_source = Path(__file__).resolve().parents[2]
_repository = _source.parent.parent.parent
if _source.name == "src" and (_repository / "tools" / "common_code.py").is_file():
    # In a checkout, as under an editable install, the copies may be missing or old.
    __path__ = [str(_repository / "common")]
