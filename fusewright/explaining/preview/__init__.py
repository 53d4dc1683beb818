"""A preview: what the passes would do on a GPU that is not here, found by tracing with fake tensors of that device."""
