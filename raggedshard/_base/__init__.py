"""What every other layer shares: errors, options, meshes, size expressions and access to JAX."""
