"""What every other folder shares: errors, options, leaves, sizes, meshes and backends."""
