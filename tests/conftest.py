import importlib.util
import signal

import numpy as np
import pytensor  # noqa: F401  Its import raises the recursion limit, which Hypothesis must not see.
import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("quick")

# A shell starts background jobs with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

NO_THEANO = pytest.mark.skipif(not importlib.util.find_spec("theano"), reason="no theano extra")


@pytest.fixture(autouse=True)
def seeded():
    """Models that are given no seed draw one from here."""
    np.random.seed(0)


@pytest.fixture(params=["fused", "pytensor", pytest.param("theano", marks=NO_THEANO)])
def engine(request):
    return request.param
