"""Describing and building transformers models, their first weights, and the fast path."""
