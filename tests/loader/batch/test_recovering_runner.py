"""What `RecoveringRunner` remembers must save work, and must change no result."""

from unittest.mock import patch

import numpy as np
import pytest
from nvidia.dali import Pipeline

from feedline import ops
from feedline_loader.batch.bad_samples import RecoveringRunner
from feedline_loader.engines.cpu.engine import TunedEngine
from feedline_loader.row_errors import BadRows
from support.images import encoded, picture
from support.in_process import crop_job

GOOD, PNG = (encoded(picture(seed, 40, 50), "PNG") for seed in range(2))


def run(runner, files):
    job = crop_job(files, lambda size: (0, 0, *size), ops.Decode())
    output = job.views[""].allocate(np.empty)
    runner(job, {"": output})
    return output


def watch_dali():
    return patch.object(Pipeline, "run", autospec=True, side_effect=Pipeline.run)


def test_a_file_that_dali_rejected_before_does_not_fail_its_batch_again():
    runner, bad_checksum = RecoveringRunner(TunedEngine(1)), PNG[:-16] + bytes(4) + PNG[-12:]
    expected = run(runner, [GOOD, PNG, GOOD])
    assert np.array_equal(run(runner, [GOOD, bad_checksum, GOOD]), expected)
    with watch_dali() as dali:
        assert np.array_equal(run(runner, [GOOD, bad_checksum, GOOD]), expected)
    # The probe decodes the file and then its known good image. The batch runs once.
    assert [len(call.kwargs["files"]) for call in dali.call_args_list] == [1, 1, 3]


def test_a_file_that_fails_for_every_crop_is_not_decoded_again():
    runner, damaged = RecoveringRunner(TunedEngine(1)), PNG[:300] + bytes(200) + PNG[500:]
    with pytest.raises(BadRows) as first:
        run(runner, [GOOD, damaged])
    with watch_dali() as dali, pytest.raises(BadRows) as second:
        run(runner, [damaged, GOOD])
    assert second.value.reasons == {0: first.value.reasons[1]}
    assert not dali.called
