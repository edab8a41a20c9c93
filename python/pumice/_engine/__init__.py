"""The one optimizer engine. It knows no `torch.optim.Optimizer`.

A front end turns its settings into batches of slots, and then takes a step in two calls:

    controls = measure(op, batches)  # norms, clipping and skipping; changes no weight or state
    apply(op, batches, controls)     # the update of all these slots, or of any of them

`op` names the front end in errors.
"""

from pumice._engine.clipping import Controls, measure
from pumice._engine.slots import Batch, Clipping, Slot
from pumice._engine.update import apply

__all__ = ["Batch", "Clipping", "Controls", "Slot", "apply", "measure"]
