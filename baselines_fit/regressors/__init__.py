"""The Gaussian regressors, for rows and for images."""
