"""The last module that the fork server imports."""

import gc

gc.freeze()  # or a child's first full collection writes to, and so copies, every page of the imported modules
