"""What a long `wbgan neighbours` prints when standard error is not a terminal."""

import numpy as np
import pytest
from digits import DIGITS

from wbgan_dist.evaluation.extractors import EXTRACTOR_SPECS, warn_if_slow_on_cpu
from wbgan_dist.system import console
from wbgan_dist.workflows.neighbours import find_neighbours


@pytest.mark.parametrize("extractor", ["inception-tv", "pixels"])
def test_neighbours_logs_extractor_and_progress(extractor, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(EXTRACTOR_SPECS, "inception-tv", EXTRACTOR_SPECS["pixels"])
    monkeypatch.setattr(console, "LOG_SECONDS", 0)
    warn_if_slow_on_cpu.cache_clear()
    np.save(path := str(tmp_path / "images.npy"), DIGITS[:320])
    find_neighbours(path, path, tmp_path / "out.png", extractor=extractor, samples=4)
    stderr = capsys.readouterr().err
    assert f"4 samples with 320 training images by {extractor}" in stderr
    assert "320 training images: 50%" in stderr
    assert ("pass --extractor timm:" in stderr) == (extractor != "pixels")
