"""A mapping inside a mapping: the elements of all items' lists run as the items of one further call."""
