"""The main script of the subprocess that runs an isolated test. It starts pytest.

The script is run by its path and imports nothing from torch_test_utils, because pytest warns if a plugin's package was
imported before pytest started.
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

    # Exit with status 0 even if the test fails, so that the parent process can treat any other status as a crash.
    try:
        pytest.main(launch["args"], launch["plugins"])
    except Exception:
        with open(launch["error_file"], "w", encoding="utf-8") as file:
            traceback.print_exc(file=file)


if __name__ == "__main__":
    main()
