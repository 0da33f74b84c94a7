"""The transfer of a step's inputs to the device."""

import numpy as np
import pytest
import torch

from wbgan_dist.config.presets import load_config
from wbgan_dist.step.batch import ALIGNMENT_BYTES, copy_in_one_transfer, make_batch
from wbgan_dist.step.compilation import list_tensors


@pytest.mark.parametrize("row_count, critic_steps", [(1, 1), (3, 2)])
def test_transfer_preserves_every_tensor_in_one_aligned_buffer(row_count, critic_steps):
    overrides = ["data.path=unused", "model.conditional=true", f"train.critic_steps={critic_steps}"]
    config, rng = load_config("wbgan32", overrides), np.random.default_rng(0)

    def read_rows(_):
        return rng.integers(0, 256, (row_count, 5, 7, 3), np.uint8), rng.integers(1, 9, row_count)

    batch = make_batch(config, read_rows, range(row_count), latent_dim=9, step=4)
    copied = copy_in_one_transfer(batch, torch.device("cpu"))

    torch.testing.assert_close(copied, batch, rtol=0, atol=0)
    tensors = list_tensors(copied)
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 1
    assert all(tensor.storage_offset() * tensor.itemsize % ALIGNMENT_BYTES == 0 for tensor in tensors)
