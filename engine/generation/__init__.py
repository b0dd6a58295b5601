"""Text generation: the KV cache, the scheduler and sampling."""
