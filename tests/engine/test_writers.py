import resource

import pytest
from detectron2.utils.events import EventStorage
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ilod.engine.writers import default_writers


def test_tensorboard_reads_the_events(tmp_path):
    board = default_writers(str(tmp_path), 10)[2]
    with EventStorage(3) as storage:
        storage.put_scalar("loss", 0.5)
        board.write()
    board.close()
    [event] = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert (event.step, event.value) == (3, 0.5)


@pytest.mark.parametrize(("index", "name"), [(1, r"metrics\.json"), (2, r"tfevents\S+")])
def test_a_full_disk_names_the_file(tmp_path, index, name):
    writer = default_writers(str(tmp_path), 10)[index]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with EventStorage() as storage, pytest.raises(OSError, match=f"{name} cannot be written"):
        storage.put_scalar("loss", 0.5)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
        try:
            writer.write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    writer.close()
