"""The quick start and twenty hard posteriors, beside nutpie."""
