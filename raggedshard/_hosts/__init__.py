"""Several processes: agreement between them, their loss, and copies of shared arrays."""
