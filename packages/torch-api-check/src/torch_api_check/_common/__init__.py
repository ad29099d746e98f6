"""The modules of the repository's common/ folder. A build copies them here, so edit the originals."""

from pathlib import Path

_source = Path(__file__).resolve().parents[2]
_repository = _source.parent.parent.parent
if _source.name == "src" and (_repository / "tools" / "common_code.py").is_file():
    # We are running from a git checkout, as with an editable install. The copies in this folder may be missing or out
    # of date, so import the originals from common/.
    __path__ = [str(_repository / "common")]
