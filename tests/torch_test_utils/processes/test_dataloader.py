from importlib.util import find_spec

import pytest

from tests.torch_test_utils.processes.children import notes


@pytest.mark.skipif(find_spec("torch") is None, reason="needs torch")
def test_workers_may_have_children_and_end_with_a_program_that_leaves_its_loader_open(stage):
    """Also with the sharing strategy of macOS, whose manager process descends from a worker and must outlive it."""
    program = stage.launch(
        """
        import torch
        from multiprocessing.util import Finalize
        from tests.torch_test_utils.processes.datasets import Squares, share_by_file
        from torch_test_utils import NonDaemonicSpawnContext

        share_by_file()
        context = NonDaemonicSpawnContext(process_pre_init_func=share_by_file, waits=QUICK)
        loader = torch.utils.data.DataLoader(Squares(folder), 2, num_workers=1, multiprocessing_context=context)
        batches = iter(loader)
        held = [next(batches)]
        note(folder, "batch", held[0].sum().item())
        Finalize(None, held.clear, exitpriority=-1)  # after the worker has ended; this needs the manager
        wait_for(folder, "exit")
        """
    )
    stderr = stage.finish(program, "worker", "grandchild")
    assert "Traceback" not in stderr, stderr
    assert notes(stage.folder, "batch") == ["13"]
