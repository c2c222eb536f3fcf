"""Installs a simulated GPU at interpreter startup in any process that has this directory on PYTHONPATH."""

import os

from tests.gpu.simulated import simulate_machine

_simulation = simulate_machine(os.environ["SIMULATED_GPU"], libraries=os.environ["SIMULATED_LIBRARIES"].split())
_simulation.__enter__()
