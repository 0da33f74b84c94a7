"""FID, KID, Inception Score, precision and recall, in one distributed pass."""
