"""The kernels in Triton's language. Only `build` and the tests import them, so the job needs no Triton."""
