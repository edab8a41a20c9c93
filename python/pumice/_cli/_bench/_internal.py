"""What the rest of the command line may use from the harness."""

from pumice._cli._bench._case import Settings, UsageError
from pumice._cli._bench._command import run_benchmarks
