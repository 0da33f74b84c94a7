"""The intermediate latent space W, in which truncation, projection and class interpolation act.

A generator's `map_latents(z, labels)` returns the output of its first block, with whatever else the later
blocks read, and `synthesize(*parts)` completes the images. w is the concatenation of those parts. It lies
after a nonlinearity because pixel norm cancels the scale of z, and because z = 0 is no average image.
For a plug-in generator without the two methods, w is z.
"""

from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from numbers import Integral, Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wbgan_dist.models.latents import Latents
from wbgan_dist.models.noise import NoiseStream, sample_noise
from wbgan_dist.system.errors import UserError
from wbgan_dist.system.gpu import configure_cudnn
from wbgan_dist.system.pixels import to_uint8

MEAN_PAIR_COUNT = 128  # antithetic pairs (z, -z) for each class mean, which cancel the linear part of w
MEAN_SEED = 2
MAX_PSI = 100  # in magnitude, which keeps w far from overflow
FRAMES_PER_KEYFRAME = 24
MAX_KEYFRAMES, MAX_FRAMES = 10_000, 1_000_000


def check_truncation_psi(truncation_psi: float) -> None:
    if not (isinstance(truncation_psi, Real) and -MAX_PSI <= truncation_psi <= MAX_PSI):
        raise UserError(
            f"truncation_psi must be a finite number within ±{MAX_PSI}, such as 0.7, got {truncation_psi!r}."
        )


def make_loop_times(keyframe_count: int, frame_count: int | None) -> Tensor:
    """Return the evenly spaced times of an animation's frames, for `interpolate_keyframes`."""
    if not 2 <= keyframe_count <= MAX_KEYFRAMES:
        raise UserError(
            f"Interpolation needs from two to {MAX_KEYFRAMES:,} seeds or latents, as in --seeds 0,1, "
            f"got {keyframe_count:,}."
        )
    count = FRAMES_PER_KEYFRAME * keyframe_count if frame_count is None else frame_count
    if not (isinstance(count, Integral) and 1 <= count <= MAX_FRAMES):
        raise UserError(f"The frame count must be an integer from 1 to {MAX_FRAMES:,}, got {count!r}.")
    return torch.arange(count, dtype=torch.float64) * keyframe_count / count


class LatentSpace:
    """Caches the mean w of each class, so the generator's weights must not change during its lifetime."""

    def __init__(self, generator: Any) -> None:
        self.generator, self.is_split = generator, hasattr(generator, "map_latents")
        rows, shape = range(MEAN_PAIR_COUNT), (generator.latents,)
        z = sample_noise("standard_normal", NoiseStream.SAMPLE_LATENTS, rows, shape, MEAN_SEED)
        self.reference_z = torch.cat([z, -z]).to(next(generator.parameters()))
        self.class_means: dict[int, Tensor] = {}
        parts = self._map_to_parts(self.reference_z[:1], self.reference_z.new_zeros(1, dtype=torch.long))
        self.part_shapes = [part.shape[1:] for part in parts]
        self.part_sizes = [shape.numel() for shape in self.part_shapes]

    def map_latents(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return w: [n, sum(self.part_sizes)]."""
        return torch.cat([part.flatten(1) for part in self._map_to_parts(z, labels)], 1)

    def map_reference_latents(self, label: int) -> Tensor:
        """Return a fixed sample of the w of one class."""
        z = self.reference_z
        return self.map_latents(z, z.new_full((len(z),), label, dtype=torch.long))

    def compute_w(self, latents: Latents, truncation_psi: float = 1) -> Tensor:
        """Truncation is mean + ψ (w − mean), with each class's own mean (Karras et al., 2019, Appendix B)."""
        w = self.map_latents(latents.z, latents.labels) + latents.w_offsets
        if truncation_psi == 1:
            return w
        labels = latents.labels.tolist()
        for label in set(labels) - self.class_means.keys():
            self.class_means[label] = self.map_reference_latents(label).mean(0)
        return torch.stack([self.class_means[label] for label in labels]).lerp(w, float(truncation_psi))

    def generate_images(self, latents: Latents, truncation_psi: float = 1) -> Tensor:
        """Return uint8 images."""
        return to_uint8(self.synthesize(self.compute_w(latents, truncation_psi), latents.labels))

    def interpolate_keyframes(
        self, keyframes: Latents, times: Tensor, truncation_psi: float, batch_size: int
    ) -> Iterator[Tensor]:
        """Yield batches of uint8 frames of a closed loop that passes through keyframe i at time i.

        The latents follow a periodic cubic spline, so their velocity is continuous. The norm of z has a
        spline of its own, because a mean of two latents is shorter than any that training sampled.
        """
        from scipy.interpolate import CubicSpline  # slow to import

        z, count = keyframes.z, len(keyframes)
        points = torch.cat([z.norm(dim=1, keepdim=True), z, keyframes.w_offsets], 1).double().cpu().numpy()
        spline = CubicSpline(range(count + 1), points[[*range(count), 0]], bc_type="periodic")
        for batch_times in times.split(batch_size):
            values = torch.from_numpy(spline(batch_times.numpy())).to(z)
            norm, direction, w_offsets = values.tensor_split([1, 1 + z.shape[1]], 1)
            start_labels, end_labels = (keyframes.labels[(batch_times.long() + i) % count] for i in (0, 1))
            start = Latents(norm * F.normalize(direction), start_labels, w_offsets)
            start_w = self.compute_w(start, truncation_psi)
            end_w = self.compute_w(replace(start, labels=end_labels), truncation_psi)
            fraction = batch_times.frac().to(z)
            w = start_w.lerp(end_w, (fraction**2 * (3 - 2 * fraction))[:, None])  # smoothstep between classes
            yield to_uint8(self.synthesize(w, start_labels.where(fraction < 0.5, end_labels)))

    def compute_checksum(self) -> str:
        """Omits the buffers, which calibration computes with different rounding on each device."""
        digest = sha256()
        for parameter in self.generator.parameters():
            digest.update(parameter.detach().float().cpu().numpy().tobytes())
        return digest.hexdigest()

    @configure_cudnn()
    def synthesize(self, w: Tensor, labels: Tensor) -> Tensor:
        """Return images in [-1, 1]."""
        if not self.is_split:
            return self.generator(w, labels)
        parts = zip(w.split(self.part_sizes, 1), self.part_shapes, strict=True)
        return self.generator.synthesize(*(part.unflatten(1, shape) for part, shape in parts))

    @configure_cudnn()
    def _map_to_parts(self, z: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return self.generator.map_latents(z, labels) if self.is_split else (z,)
