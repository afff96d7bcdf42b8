"""Tests of `routed_experts`."""
