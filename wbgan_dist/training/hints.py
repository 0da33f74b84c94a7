"""The commands that messages suggest: Python calls if a plug-in is in `__main__`, or else shell commands."""

import shlex

from wbgan_dist.config.plugin_hashes import get_plugin_names
from wbgan_dist.config.plugins import is_defined_in_main, is_plugin
from wbgan_dist.config.schema import Config


def format_train_command(config: Config, run: str, *overrides: str) -> str:
    if any(map(is_defined_in_main, get_plugin_names(config).values())):
        return f"`wbgan_dist.train({run!r}{f', {shlex.join(overrides)!r}' * bool(overrides)})`"
    return f"`{shlex.join(['wbgan', 'train', run, *overrides])}`"


def format_sample_command(config: Config, run: str) -> str:
    """Sampling imports the architecture, but no other plug-in."""
    if is_defined_in_main(config.model.arch):
        return f"`wbgan_dist.load_generator({run!r}, trust=True).make_grid(range(64))`"
    return f"`wbgan sample {shlex.quote(run)} OUT{' --trust' * is_plugin(config.model.arch)}`"
