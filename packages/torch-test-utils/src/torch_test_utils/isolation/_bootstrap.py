"""The main script of the child, the fresh interpreter that runs an isolated test. The script starts pytest.

It is run by path and imports nothing of ours, because pytest warns if a plugin's package was imported before pytest.
"""

import json
import sys
import traceback


def main() -> None:
    with open(sys.argv[1], encoding="utf-8") as file:
        launch = json.load(file)
    sys.path[:] = launch["path"]
    sys.argv[:] = launch["argv"]

    import pytest

    # Exit with status 0 whatever pytest finds, so that the parent can take any other status for a crash.
    try:
        pytest.main(launch["args"], launch["plugins"])
    except Exception:
        with open(launch["error_file"], "w", encoding="utf-8") as file:
            traceback.print_exc(file=file)


if __name__ == "__main__":
    main()
