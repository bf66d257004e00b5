"""From shapes to a plan: signatures, buckets, tiles and balance. Needs no arrays and no devices."""
