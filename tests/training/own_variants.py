"""Example plug-ins: an adversarial loss, a penalty, a bound and architectures."""

import torch
from torch import nn

from wbgan_dist.models.noise import make_noise
from wbgan_dist.models.norms import BatchNorm, MinibatchStd
from wbgan_dist.objective import score_and_slope


def average_relativistic(real, fake):
    gap = torch.cat([real - fake.mean(), real.mean() - fake])
    return nn.functional.softplus(-gap).mean(), nn.functional.softplus(gap).mean()


def gpfake(critic, real, fake, mix):
    scores, squared_gradient_norm = score_and_slope(critic, fake)
    return torch.cat([critic(real), scores]), 10 * squared_gradient_norm.mean()


def mean_gap(fake, real):
    return (fake.mean(0) - real.mean(0)).norm()


class Generator(nn.Module):
    latents = 16

    def __init__(self, resolution, width, norm):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(16, width), norm, nn.Linear(width, 3 * resolution**2), nn.Tanh()
        )
        self.shape = (-1, 3, resolution, resolution)

    def forward(self, z, labels):
        return self.layers(z).view(self.shape)


class Critic(nn.Sequential):
    def forward(self, images, labels):
        return super().forward(images.flatten(1)).squeeze(1)


def mlp(resolution, width, classes, norm=BatchNorm):
    critic = Critic(nn.Linear(3 * resolution**2, width), nn.Tanh(), nn.Linear(width, 1))
    return Generator(resolution, width, norm(width)), critic


class NoisyGenerator(Generator):
    def forward(self, z, labels):
        return super().forward(z, labels) + 0.1 * make_noise(z, self.shape[1:])


def noisy(resolution, width, classes, output_count=2):
    """Noise inputs, minibatch standard deviation, and a critic with several outputs."""
    hidden = nn.Linear(3 * resolution**2, width), nn.Tanh(), MinibatchStd()
    critic = Critic(*hidden, nn.Linear(width + 1, width), nn.Tanh(), nn.Linear(width, output_count))
    return NoisyGenerator(resolution, width, nn.Identity()), critic


def stock_norm(resolution, width, classes):
    """Rejected at start-up: `nn.BatchNorm1d` would use only one process's images."""
    return mlp(resolution, width, classes, nn.BatchNorm1d)


def dropout(resolution, width, classes):
    """Rejected at start-up: dropout uses random numbers."""
    return mlp(resolution, width, classes, lambda width: nn.Dropout())
