"""Networks and their layers as frozen settings, and the distributions that they give."""
