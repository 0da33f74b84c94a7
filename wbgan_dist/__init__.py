"""A distributed trainer for Wasserstein-Bounded GANs."""

import random
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wbgan_dist.api import evaluate, project, train
    from wbgan_dist.bounds import bounded_loss, bounded_pair_loss
    from wbgan_dist.checkpoint.networks import load_critic, load_generator
    from wbgan_dist.models.latents import Latents
    from wbgan_dist.sinkhorn.distances import sinkhorn_distance
    from wbgan_dist.system.errors import UserError
    from wbgan_dist.workflows.frechet_distance import FrechetDistance

# A process started in a clone imports this copy instead of the installed one. In a clone, configs/,
# data_tools/ and launch/ are siblings of the package.
if ((_repository_root := Path(__file__).parents[1]) / "pyproject.toml").exists():
    __path__.append(str(_repository_root))

__all__ = [
    "FrechetDistance",
    "Latents",
    "UserError",
    "bounded_loss",
    "bounded_pair_loss",
    "evaluate",
    "load_critic",
    "load_generator",
    "project",
    "sinkhorn_distance",
    "train",
]
_DEFINING_MODULES = {
    "FrechetDistance": "workflows.frechet_distance",
    "Latents": "models.latents",
    "UserError": "system.errors",
    "bounded_loss": "bounds",
    "bounded_pair_loss": "bounds",
    "evaluate": "api",
    "load_critic": "checkpoint.networks",
    "load_generator": "checkpoint.networks",
    "project": "api",
    "sinkhorn_distance": "sinkhorn.distances",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    """Import public names lazily, so that the command line starts without torch."""
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    random_state = random.getstate()  # importing rich consumes a random number
    globals()[name] = getattr(import_module(f"{__name__}.{_DEFINING_MODULES[name]}"), name)
    random.setstate(random_state)
    return globals()[name]


def __dir__() -> list[str]:
    """Include the lazy names, for tab completion."""
    return list({*globals(), *_DEFINING_MODULES})
