"""Arrays and modules sharded along axes that the devices do not divide evenly."""
