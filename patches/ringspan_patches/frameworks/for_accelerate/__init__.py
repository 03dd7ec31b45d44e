"""accelerate's cp_size, with the ring in place of torch's context parallelism. Importing this applies it."""

import accelerate  # noqa: F401  (first, so that the modules below find it whole)

from ringspan_patches.frameworks.for_accelerate import (
    prepare,  # noqa: F401
    replicas,  # noqa: F401
    state,  # noqa: F401
    tensor_parallel,  # noqa: F401
)
