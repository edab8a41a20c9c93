"""What the rest of Pumice may use from this package, beyond its public names."""

from pumice.sparse._batch_norm import is_known_empty
from pumice.sparse._carrier import Carrier, teach_deepspeed
from pumice.sparse._checkpoints import VOXEL_COUNT, check_layout, in_current_layout
from pumice.sparse._convolve import convolve
from pumice.sparse._dense import from_dense, to_dense
from pumice.sparse._fusion import Step, run_steps
from pumice.sparse._maps import (
    Algorithm,
    NeighbourMap,
    strided_map,
    submanifold_map,
    transposed_map,
    way_back,
)
from pumice.sparse._plain import declare_plain, role_of, with_subclasses
from pumice.sparse._pool import pool_entries, pool_windows, pooling_window
from pumice.sparse._recorded import (
    AnySites,
    RecordedSites,
    current,
    differ,
    is_recording,
    shapes_differ,
)
from pumice.sparse._rows import gather as gather_rows
from pumice.sparse._rows import reduce as reduce_rows
from pumice.sparse._sites import Sites, Spread, is_on_device, outside_graph
from pumice.sparse._voxel import find_voxels, repeat_rows
from pumice.sparse._window import PerAxis, Window, per_axis
