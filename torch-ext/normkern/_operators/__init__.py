"""The torch operators behind the public functions: schemas, checks, CPU paths and gradients."""
