import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ranks
from distributed.sharding import mesh_of, place, whole
from pumice.distributed import latest_checkpoint, new_checkpoint


def save(folder, value, victim=None, moment=None):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    dies = dist.get_rank() == victim
    if dies and moment == "writing":
        os.fsync = die
    with new_checkpoint(folder) as path:
        dcp.save({"x": place(torch.full((8,), value), mesh_of(2), (0,))}, checkpoint_id=path)
        if dies:
            die()


def load(folder):
    state = {"x": place(torch.zeros(8), mesh_of(2), (0,))}
    dcp.load(state, checkpoint_id=latest_checkpoint(folder))
    return set(whole(state["x"]).tolist())


@pytest.mark.parametrize(("victim", "moment"), [(0, "writing"), (1, "after")])
def test_killing_a_rank_during_a_save_leaves_the_previous_checkpoint(tmp_path, victim, moment):
    ranks.run(save, 2, tmp_path, 1.0)
    with pytest.raises(ranks.RankFailure) as failure:
        ranks.run(save, 2, tmp_path, 2.0, victim, moment)
    assert failure.value.exit_codes[victim] == -signal.SIGKILL
    assert list((tmp_path / "save-000002.partial").iterdir())
    assert ranks.run(load, 2, tmp_path) == [{1.0}, {1.0}]

    ranks.run(save, 2, tmp_path, 3.0)
    assert ranks.run(load, 2, tmp_path) == [{3.0}, {3.0}]
    assert os.listdir(tmp_path) == ["save-000002"]


def test_one_process_keeps_the_last_few_and_leaves_other_files(tmp_path):
    folder = tmp_path / "run"
    assert latest_checkpoint(folder) is None
    for number in range(3):
        with new_checkpoint(folder, keep=2) as path:
            (path / "number").write_text(str(number))
            (folder / "save-notes").touch()
    with pytest.raises(ZeroDivisionError), new_checkpoint(folder):
        raise ZeroDivisionError
    assert (latest_checkpoint(folder) / "number").read_text() == "2"
    names = ["save-000002", "save-000003", "save-000004.partial", "save-notes"]
    assert sorted(os.listdir(folder)) == names
    with pytest.raises(ValueError, match="keep to be at least 1"), new_checkpoint(folder, keep=0):
        pass


@pytest.mark.parametrize("names", [[], ["__0_0.distcp", "run.pt"]])
def test_a_save_that_is_still_running_does_not_replace_the_last(tmp_path, names):
    with new_checkpoint(tmp_path) as path:
        (path / "__0_0.distcp").touch()
        (path / ".metadata").touch()
    with pytest.raises(OSError, match="wait for async_save"), new_checkpoint(tmp_path) as path:
        [(path / name).touch() for name in names]
    assert (latest_checkpoint(tmp_path) / ".metadata").exists()


def save_into_bad_folders(root):
    with pytest.raises(OSError, match="shared folder"), new_checkpoint(root / str(dist.get_rank())):
        pass
    with pytest.raises(FileExistsError), new_checkpoint(root / "file"):
        pass


def test_every_rank_hears_of_a_bad_folder(tmp_path):
    (tmp_path / "file").touch()
    ranks.run(save_into_bad_folders, 2, tmp_path)
