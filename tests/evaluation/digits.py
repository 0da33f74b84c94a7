"""The 8×8 digits of scikit-learn, as uint8 test images."""

import numpy as np
from sklearn.datasets import load_digits

DIGITS = (15 * load_digits().images).astype(np.uint8)
