"""What the command line uses of this package."""

from pumice.compat._importer import deactivate_all, has_namesake, is_installed
from pumice.compat._registry import ADAPTERS
