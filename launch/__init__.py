"""Accelerate configurations and cluster scripts. `wbgan launcher` prints them."""
