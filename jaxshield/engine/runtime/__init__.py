"""Running kernels: the route and its costs, chunks, slices, caches, devices and tracing."""
