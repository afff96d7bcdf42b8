"""Rotary embeddings, alone and after an RMSNorm."""
