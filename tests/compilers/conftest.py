"""Real checks of the GPU path that need no GPU. `make test-compilers` puts Triton and tensorrt-rtx on the path."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
