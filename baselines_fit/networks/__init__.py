"""Networks as frozen settings, and the Gaussian that they give."""
