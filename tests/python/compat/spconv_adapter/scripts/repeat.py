"""Runs a pickled network on a pickled tensor, without compat.install, and saves the results."""

import pickle
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[3]))
from compat.spconv_adapter.support import results

torch.save(results(*pickle.loads(Path(sys.argv[1]).read_bytes())), sys.argv[2])
