"""Every private name of JAX that is used, and every patch that is made to it."""
