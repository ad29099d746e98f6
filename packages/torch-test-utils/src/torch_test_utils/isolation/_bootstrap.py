"""The child's main script.

It is run by path and imports nothing of ours: pytest warns about a plugin's package that was imported before it.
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

    # The exit status is left at 0 whatever pytest finds, so that any other status means a crash.
    try:
        pytest.main(launch["args"], launch["plugins"])
    except Exception:
        child = sys.modules.get(launch["child_plugin"])
        if child is None:
            raise
        child.send("error", traceback.format_exc())


if __name__ == "__main__":
    main()
