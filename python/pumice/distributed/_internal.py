"""What the rest of Pumice may use from this package, beyond its public names."""

from pumice.distributed._checkpoints import replacing_together
from pumice.distributed._checksums import check_archive, on_each_rank
from pumice.distributed._fp8_hook import average_in_place, gradients_of, side_stream
from pumice.distributed._replicas import assign_owners, average_gradients, broadcast, rank_count
