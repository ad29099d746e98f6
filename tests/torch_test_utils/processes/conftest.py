import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import psutil
import pytest

from tests.torch_test_utils.processes.children import PATIENCE, notes, wait_for


class Stage:
    """Starts test programs, and tracks their processes through the files that they write to `folder`."""

    def __init__(self, folder, root):
        self.folder = folder
        self._root = root
        self._seen = {}
        self._programs = []

    def launch(self, body, **options):
        """Start a Python process that runs the code `body`, which can use `folder` and everything in children.py."""
        prelude = "from tests.torch_test_utils.processes.children import *\nfolder = sys.argv[1]\n"
        path = os.pathsep.join(filter(None, [str(self._root), os.environ.get("PYTHONPATH")]))
        program = subprocess.Popen(
            [sys.executable, "-W", "error::ResourceWarning", "-c", prelude + textwrap.dedent(body), self.folder],
            env={**os.environ, "PYTHONPATH": path},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self._programs.append(program)
        return program

    def finish(self, program, *names):
        """Wait for the processes `names` to start, tell `program` to exit, and return its stderr. None may survive."""
        self.meet(*names)
        self.tell("exit")
        stdout, stderr = program.communicate(timeout=PATIENCE)
        assert (program.returncode, stdout) == (0, ""), stderr
        assert self.survivors() == []
        return stderr

    def meet(self, *names):
        wait_for(self.folder, *names)
        self._seen.update({name: psutil.Process(int(notes(self.folder, name)[0])) for name in names})

    def watchdog_of(self, program):
        children = psutil.Process(program.pid).children()
        [watchdog] = [child for child in children if "--torch-test-utils-watchdog" in child.cmdline()]
        return watchdog

    def tell(self, word):
        (self.folder / word).write_text("now")

    def history(self, name):
        return notes(self.folder, name)[1:]

    def survivors(self):
        names = []
        for name, process in self._seen.items():
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    names.append(name)
        return names

    def clear(self):
        for name in self.survivors():
            with suppress(psutil.NoSuchProcess):
                self._seen[name].kill()
        for program in self._programs:
            program.kill()
            program.communicate(timeout=PATIENCE)


@pytest.fixture
def stage(tmp_path, request):
    stage = Stage(tmp_path, request.config.rootpath)
    yield stage
    stage.clear()
