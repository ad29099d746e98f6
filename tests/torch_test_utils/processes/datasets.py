import torch

from tests.torch_test_utils.processes import children


def share_by_file():
    torch.multiprocessing.set_sharing_strategy("file_system")


class Squares(torch.utils.data.Dataset):
    """A dataset that returns two items. At the third, it starts a child process and hangs until it gets SIGKILL."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            children.start(children.stubborn, self.folder, "grandchild")
            children.stubborn(self.folder, "worker")
        return torch.tensor((index + 2) ** 2)
