"""All that the library knows of earlier releases: their states, settings and modules."""
